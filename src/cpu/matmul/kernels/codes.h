// Decoders of one vector of codes, in which each 32-bit lane holds kPerLane of them. A decoder gives:
//
//   split<InOrder>(codes, split)   whatever the codes of that vector share
//   value(split, n)                vector n of kPerLane, as multiples of unit(). InOrder, lane l is code n of lane l.
//   element(n, lane)               which code that is when not InOrder
//   mark(seen, codes)              notes NaN codes, which decode as numbers; `nan_lanes(seen)` finds them
//
// Codes that are small integers also give `signed_bytes(words, to)`: eight codes of each lane as two words of bytes,
// where `depth_of_byte` and `byte_of_depth` say which is which. In the top byte of a word they are multiples of unit().
#pragma once

using CodeBytes = Vector<uint8_t, 4 * kLanes>;
using CodeHalves = Vector<uint16_t, 2 * kLanes>;

/// The signed byte n of each lane, times 2^24.
TILEWRIGHT_INLINE Reals byte_of_each(Bits bytes, int n) {
  const Bits top = bytes << (24 - 8 * n);
  return convert<Real>(reinterpret<Masks>(n == 0 ? top : top & 0xFF000000));
}

template <int PerLane>
struct FiniteCodes {
  static constexpr int kPerLane = PerLane;
  static constexpr bool kHasNan = false;
  static constexpr bool kGivesWords = false;
  static constexpr bool kSplitsInMemory = false;

  static constexpr int element(int n, int lane) { return lane * kPerLane + n; }
  using Split = Bits;
  template <bool InOrder>
  TILEWRIGHT_INLINE static void split(Bits codes, Split& to) {
    to = codes;
  }
  TILEWRIGHT_INLINE static void mark(CodeBytes& /*seen*/, Bits /*codes*/) {}
  TILEWRIGHT_INLINE static Masks nan_lanes(CodeBytes /*seen*/) { return Masks{}; }
};

struct Int8Codes : FiniteCodes<4> {
  explicit Int8Codes(Packing /*packing*/) {}

  static constexpr Real unit() { return 0x1p-24F; }
  TILEWRIGHT_INLINE static Reals value(Bits codes, int n) { return byte_of_each(codes, n); }

  TILEWRIGHT_INLINE static void signed_bytes(const Bits* words, Bits (&to)[2]) {
    to[0] = words[0];
    to[1] = words[1];
  }
  static constexpr int depth_of_byte(int byte) { return byte; }
  static constexpr int byte_of_depth(int depth) { return depth; }
};

struct UInt8Codes : FiniteCodes<4> {
  explicit UInt8Codes(Packing /*packing*/) {}

  static constexpr Real unit() { return 1; }
  TILEWRIGHT_INLINE static Reals value(Bits codes, int n) {
    return convert<Real>(reinterpret<Masks>(codes >> (8 * n) & 0xFF));
  }
};

/// Moved into the fields of float16, which the hardware widens, subnormals included.
template <DType Flavour>
struct Float8Codes {
  static constexpr int kPerLane = 4;
  static constexpr bool kHasNan = true;
  static constexpr bool kGivesWords = false;
  /// On Zen, widening from memory is twice as fast as from a register.
  static constexpr bool kSplitsInMemory = kVectorBytes >= 32;

  explicit Float8Codes(Packing /*packing*/) {
    for (int code = 0; kPack == 2 && code <= 8; ++code)
      corrections_[code] = BFloat16(static_cast<float>(Float8<Flavour>{static_cast<uint8_t>(code)})).bits - (code << 4);
  }

  static constexpr Real unit() { return Float8<Flavour>::kRebias; }
  static constexpr int element(int n, int lane) { return (n / 2 * kLanes + lane) * 2 + n % 2; }

  using Split = std::array<uint16_t, 4 * kLanes>;
  template <bool InOrder>
  TILEWRIGHT_INLINE static void split(Bits codes, Split& to) {
    auto pairs = reinterpret<CodeHalves>(codes);
    if constexpr (InOrder) pairs = unzip(pairs, std::make_index_sequence<2 * kLanes>{});
    TILEWRIGHT_UNROLL
    for (int byte = 0; byte < 2; ++byte) {
      auto fields = reinterpret<Like<int16_t, CodeHalves>>(pairs << (8 - 8 * byte)) >> 1;
      if constexpr (kVectorBytes == 32) {
        // One product does the work of both shifts.
        if (byte == 0) fields = multiply_byte_pairs(splat<decltype(pairs)>(128), pairs);
      }
      store(&to[byte * 2 * kLanes], reinterpret<CodeHalves>(fields) & 0xBF80);
    }
    if constexpr (kSplitsInMemory) keep_in_memory(to);
  }

  TILEWRIGHT_INLINE static Reals value(const Split& fields, int n) {
    return convert<Real>(from_float16(load<Halves>(&fields[(n % 2 * 2 + n / 2) * kLanes])));
  }

  /// Codes n and n + 2 of each lane as bf16, which holds them exactly. They are not multiples of the unit.
  [[nodiscard]] TILEWRIGHT_INLINE Bits plain_word(Bits codes, int n) const {
    const auto least = minimum(reinterpret<CodeBytes>(codes & 0x7F7F7F7F), splat<CodeBytes>(8));
    const auto fields = reinterpret<Like<int16_t, CodeHalves>>(reinterpret<CodeHalves>(codes) << (8 - 8 * n)) >> 4;
    return reinterpret<Bits>((reinterpret<CodeHalves>(fields) & 0x87F0) +
                             look_up(corrections_, reinterpret<CodeHalves>(least) >> (8 * n)));
  }

  TILEWRIGHT_INLINE static void mark(CodeBytes& seen, Bits codes) {
    const auto bytes = reinterpret<CodeBytes>(codes);
    seen = in_register(maximum(seen, Flavour == DType::Float8E4M3 ? bytes | 0x80 : bytes ^ 0x7F));
  }
  TILEWRIGHT_INLINE static Masks nan_lanes(CodeBytes seen) { return reinterpret<Masks>(seen == 0xFF) != 0; }

 private:
  template <size_t... Lane>
  TILEWRIGHT_INLINE static CodeHalves unzip(CodeHalves x, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(x, x, (Lane % kLanes * 2 + Lane / kLanes)...);
  }

  /// What to add to the fields of each subnormal code, and then of all the others.
  CodeHalves corrections_{};
};

/// 4-bit codes of any kind, where a vector of floats holds all their values.
class WideNibbles : public FiniteCodes<8> {
 public:
  /// With bf16 products, `word(codes, n)` gives codes n and n + 4 of each lane in one step.
  static constexpr bool kGivesWords = kPack == 2;

  explicit WideNibbles(Packing packing) {
    for (int lane = 0; lane < kLanes; ++lane) floats_[lane] = values_of(packing)[lane % 16];
    for (int lane = 0; lane < 2 * kLanes; ++lane) halves_[lane] = BFloat16(values_of(packing)[lane % 16]).bits;
  }

  static constexpr Real unit() { return 1; }
  [[nodiscard]] TILEWRIGHT_INLINE Reals value(Bits codes, int n) const {
    return convert<Real>(look_up(floats_, codes >> (4 * n)));
  }
  [[nodiscard]] TILEWRIGHT_INLINE Bits word(Bits codes, int n) const {
    return reinterpret<Bits>(look_up(halves_, reinterpret<CodeHalves>(codes >> (4 * n))));
  }

  /// A decoder whose `word` includes a scale and an offset, which are the same in all lanes.
  template <class V>
  [[nodiscard]] TILEWRIGHT_INLINE WideNibbles scaled(V scale, V offset) const {
    const V values = multiply_add(floats_, scale, offset);
    WideNibbles result = *this;
    result.halves_ = round_to_bf16(values, values);
    return result;
  }

 private:
  Vector<float, kLanes> floats_{};
  CodeHalves halves_{};
};

/// The same for narrower vectors, by way of a table of bytes.
class NarrowNibbles : public FiniteCodes<8> {
 public:
  explicit NarrowNibbles(Packing packing) {
    for (int n = 0; n < 4 * kLanes; ++n) table_[n] = static_cast<int8_t>(2 * values_of(packing)[n % 16]);
  }

  static constexpr Real unit() { return 0x1p-25F; }
  using Split = Bits[2];
  template <bool InOrder>
  TILEWRIGHT_INLINE void split(Bits codes, Split& to) const {
    to[0] = reinterpret<Bits>(look_up_bytes(table_, reinterpret<CodeBytes>(codes & 0x0F0F0F0F)));
    to[1] = reinterpret<Bits>(look_up_bytes(table_, reinterpret<CodeBytes>(codes >> 4 & 0x0F0F0F0F)));
  }
  TILEWRIGHT_INLINE static Reals value(const Split& bytes, int n) { return byte_of_each(bytes[n % 2], n / 2); }

  TILEWRIGHT_INLINE void signed_bytes(const Bits* words, Bits (&to)[2]) const { split<true>(*words, to); }
  static constexpr int depth_of_byte(int byte) { return byte % 4 * 2 + byte / 4; }
  static constexpr int byte_of_depth(int depth) { return depth % 2 * 4 + depth / 2; }

 private:
  CodeBytes table_{};
};

/// Calls `visit(std::type_identity<Codes>)`.
template <class Visitor>
void visit_codes(const Weights& weights, const Visitor& visit) {
  if constexpr (std::is_same_v<std::conditional_t<true, Real, Visitor>, float>) {
    using Nibbles = std::conditional_t<kLanes >= 16, WideNibbles, NarrowNibbles>;
    if (weights.is_packed()) return visit(std::type_identity<Nibbles>{});
    if (weights.values.dtype == DType::Int8) return visit(std::type_identity<Int8Codes>{});
    if (weights.values.dtype == DType::UInt8) return visit(std::type_identity<UInt8Codes>{});
    if (weights.values.dtype == DType::Float8E4M3) return visit(std::type_identity<Float8Codes<DType::Float8E4M3>>{});
    visit(std::type_identity<Float8Codes<DType::Float8E4M3Fnuz>>{});
  }
}
