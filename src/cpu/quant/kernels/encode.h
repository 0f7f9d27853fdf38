// From numbers that have been scaled to their codes.
#pragma once

namespace quant {

/// Rounds to nearest even, and saturates. Its formula for floats is that of `saturate_to`.
class Encoder {
 public:
  Encoder(const CodeRange& range, bool packed)
      : range_(range),
        dropped_(23 - range.fraction_bits),
        least_normal_((128 - range.bias) << 23),
        sign_shift_(packed ? 28 : 24),
        packed_(packed) {}

  void write(const float* row, int width, uint8_t* to) const {
    const Encoder own = *this;
    if (range_.fraction_bits == 0) return write_each(row, width, to, [&](Floats x) { return own.integer(x); });
    write_each(row, width, to, [&](Floats x) { return own.floating(x); });
  }

 private:
  using Bytes = Vector<uint8_t, 4 * kLanes>;

  [[nodiscard]] TILEWRIGHT_INLINE Masks integer(Floats x) const {
    constexpr float kRounder = 0x1.8p23F;
    const Floats inside = minimum(maximum(x, splat<Floats>(range_.least)), splat<Floats>(range_.largest));
    return reinterpret<Masks>(inside + kRounder) & (packed_ ? 0xF : 0xFF);
  }

  [[nodiscard]] TILEWRIGHT_INLINE Masks floating(Floats x) const {
    const Floats magnitude = minimum(absolute(x), splat<Floats>(range_.largest));
    const auto wide = reinterpret<Masks>(magnitude);
    const Masks subnormal =
        reinterpret<Masks>(magnitude + std::bit_cast<float>(least_normal_ + (dropped_ << 23))) & 0x7F;
    const Masks normal =
        (wide + ((1 << (dropped_ - 1)) - 1 + (1 << 23) - least_normal_) + (wide >> dropped_ & 1)) >> dropped_;
    const Masks code = wide < least_normal_ ? subnormal : normal;
    const auto sign = reinterpret<Masks>((reinterpret<Bits>(x) & 0x80000000) >> sign_shift_);
    if (packed_) return code | sign;
    if (range_.bias == 8) return is_nan(x) ? splat<Masks>(0x80) : (code == 0 ? code : code | sign);
    return is_nan(x) ? splat<Masks>(0x7F) : code | sign;
  }

  /// Four vectors of codes, in order, as bytes.
  template <size_t... Byte>
  TILEWRIGHT_INLINE static Bytes narrow(const Masks (&codes)[4], std::index_sequence<Byte...> /*bytes*/) {
    const auto bytes = reinterpret<Bytes>(codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24);
    return __builtin_shufflevector(bytes, bytes, (Byte % kLanes * 4 + Byte / kLanes)...);
  }

  template <class Encode>
  TILEWRIGHT_INLINE void write_each(const float* row, int width, uint8_t* to, const Encode& encode) const {
    const auto put = [&](int at, int size, auto bytes) __attribute__((always_inline)) {
      if (at + int{sizeof(bytes)} <= size) return store(to + at, bytes);
      std::memcpy(to + at, &bytes, size - at);
    };
    for (int n = 0; n < width; n += 4 * kLanes) {
      Masks codes[4];
      TILEWRIGHT_UNROLL
      for (int v = 0; v < 4; ++v) codes[v] = encode(load<Floats>(row + n + v * kLanes));
      const Bytes bytes = narrow(codes, std::make_index_sequence<4 * kLanes>{});
      if (packed_) {
        const auto pairs = reinterpret<Vector<uint16_t, 2 * kLanes>>(bytes);
        put(n / 2, width / 2, convert<uint8_t>(pairs | pairs >> 4));
      } else {
        put(n, width, bytes);
      }
    }
  }

  CodeRange range_;
  int dropped_;
  int least_normal_;
  int sign_shift_;
  bool packed_;
};

}  // namespace quant
