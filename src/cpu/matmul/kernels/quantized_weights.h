// The reader of codes. Packing turns them while they are still small, and decodes them with columns along the lanes.
#pragma once

/// How the codes of one step share scales.
enum class Scaling : uint8_t { None, OnePerStep, SeveralPerStep };

/// One thread's floats for scales and offsets: all groups of a few columns, or a window of groups of a panel.
struct ScaleBuffers {
  static constexpr int kColumns = 4 * kLanes;
  static constexpr int kWindow = std::max(kLanes, kBlockDepth / 16);

  /// `unit` stands in for scales where there are none.
  ScaleBuffers(const Weights& weights, Real unit, Arena& arena)
      : stride(ScaleReader::padded(weights.quantization.scales)) {
    const int64_t size = std::max<int64_t>(stride * kColumns, kWindow * kPanelLanes);
    scales = arena.allocate<Real>(2 * size);
    offsets = scales + size;
    // A step may reach past the last group, and the rest of a block past the last column.
    std::fill_n(scales, size, unit);
    std::fill_n(offsets, size, Real{0});
  }

  ptrdiff_t stride;
  Real* scales = nullptr;
  Real* offsets = nullptr;
};

/// Finds a panel's scales and offsets in those buffers.
struct Factors {
  const Real* scales;
  const Real* offsets;
  int shift;

  [[nodiscard]] TILEWRIGHT_INLINE std::pair<const Real*, const Real*> at(int depth) const {
    const unsigned first = static_cast<unsigned>(depth >> shift) % ScaleBuffers::kWindow * kPanelLanes;
    return {scales + first, offsets + first};
  }
};

/// One expert's codes.
template <class Codes>
class QuantizedWeights {
 public:
  static constexpr bool kAlongDepth = true;
  static constexpr int kPerLane = Codes::kPerLane;
  static constexpr int kStep = Codes::kPerLane * kLanes;
  static constexpr int kPerByte = Codes::kPerLane / 4;

  QuantizedWeights(const Weights& weights, int expert, const ScaleBuffers& buffers)
      : codes(weights.quantization.packing),
        scales(weights.quantization.scales, weights, expert, Codes::unit()),
        offsets(weights.quantization.offsets, weights, expert, 1),
        buffers(buffers),
        shift(weights.group_shift()),
        factors{buffers.scales, buffers.offsets, shift},
        is_scaled(static_cast<bool>(weights.quantization.scales)),
        has_offsets(static_cast<bool>(weights.quantization.offsets)),
        stride(weights.values.strides[1]),
        data_(weights.values.address(expert)),
        end_(end_of(weights.values)) {}

  [[nodiscard]] const char* column(int index) const { return data_ + index * stride; }

  /// A vector that has only so many codes, and then zeros.
  [[nodiscard]] TILEWRIGHT_INLINE Bits load_few(const char* from, int available) const {
    const int bytes = std::clamp(available, 0, kStep) / kPerByte;
    if (from + sizeof(Bits) > end_) [[unlikely]]
      return load<Bits>(Padded<char, sizeof(Bits)>(from, bytes).values);
    return load<Bits>(from) & reinterpret<Bits>(lane_numbers<Like<int8_t, CodeBytes>>() < static_cast<int8_t>(bytes));
  }

  /// A patch's words, with columns along the lanes.
  using Turned = Bits[kPanelVectors][ceil_div(kBlockDepth, kStep) * kLanes];

  /// Also reads the patch's scales. Loading all before decoding any lets the cache's misses overlap.
  TILEWRIGHT_INLINE void turn(const Patch& patch, int vectors, Turned& words) const {
    constexpr int kWindow = ScaleBuffers::kWindow;
    if (const std::pair wanted(patch.column, (patch.depth >> shift) / kWindow * kWindow); buffered_ != wanted) {
      buffered_ = wanted;
      scales.read<false>(patch.column, patch.columns, wanted.second, kWindow, buffers.scales, kPanelLanes);
      offsets.read<false>(patch.column, patch.columns, wanted.second, kWindow, buffers.offsets, kPanelLanes);
    }
    for (int v = 0; v < vectors; ++v) {
      for (int d = 0; d < patch.depths; d += kStep) turn_square(patch, v * kLanes, d, words[v] + d / Codes::kPerLane);
    }
  }

  void pack(const Patch& patch, Word* panel) const {
    Turned words;
    const int vectors = vectors_in(patch.columns);
    turn(patch, vectors, words);
    for (int v = 0; v < vectors; ++v) decode(patch, v * kLanes, words[v], panel + v * kLanes);
  }

  /// The scales and offsets of kLanes columns from `first`, into the buffers' lines from `line` on.
  void read_all_groups(int first, int line) const {
    const ptrdiff_t step = buffers.stride;
    scales.read<true>(first, kLanes, 0, static_cast<int>(step), buffers.scales + line * step, step);
    offsets.read<true>(first, kLanes, 0, static_cast<int>(step), buffers.offsets + line * step, step);
  }

  void copy(const Patch patch, Word* strip) const {
    if (patch.column < strip_scales_ || patch.column + patch.columns > strip_scales_ + kLanes) {
      strip_scales_ = patch.column;
      read_all_groups(patch.column, 0);
    }
    for (int c = 0; c < kStripColumns; ++c) {
      const int index = patch.column + std::min(c, patch.columns - 1);
      Word* to = strip + c * kLanes;
      if constexpr (kPack == 2 && Codes::kHasNan) {
        if (!is_scaled && !has_offsets) {
          copy_column<Scaling::None>(index, patch, to);
          continue;
        }
      }
      1 << shift >= kStep ? copy_column<Scaling::OnePerStep>(index, patch, to)
                          : copy_column<Scaling::SeveralPerStep>(index, patch, to);
    }
  }

  [[nodiscard]] Runs memory_of(const Patch& patch) const {
    return {column(patch.column) + patch.depth / kPerByte, stride, patch.columns, patch.depths / kPerByte};
  }

  const Codes codes;
  const ScaleReader scales;  ///< Times the unit of the codes
  const ScaleReader offsets;
  const ScaleBuffers& buffers;
  const int shift;
  const Factors factors;  ///< Of the patch that was turned last
  const bool is_scaled;
  const bool has_offsets;
  const ptrdiff_t stride;

 private:
  TILEWRIGHT_INLINE void turn_square(const Patch& patch, int first, int depth, Bits* to) const {
    const char* from = column(patch.column + first) + (patch.depth + depth) / kPerByte;
    const int available = patch.depths - depth;
    Bits square[kLanes];
    if (available >= kStep && first + kLanes <= patch.columns) [[likely]] {
      TILEWRIGHT_UNROLL
      for (int c = 0; c < kLanes; ++c) square[c] = load<Bits>(from + c * stride);
    } else {
      for (int c = 0; c < kLanes; ++c)
        square[c] = first + c < patch.columns ? load_few(from + c * stride, available) : Bits{};
    }
    transpose(square);
    TILEWRIGHT_UNROLL
    for (int word = 0; word < kLanes; ++word) to[word] = square[word];
  }

  /// For kLanes columns from `first`, whose words lie along the lanes.
  TILEWRIGHT_INLINE void decode(const Patch& patch, int first, const Bits* words, Word* to) const {
    const Codes decoder = codes;
    const int span = std::min(1 << shift, kBlockDepth);
    Word* next = to;
    CodeBytes seen{};
    for (int d = 0; d < patch.depths; d += span) {
      const auto [panel_scales, panel_offsets] = factors.at(patch.depth + d);
      const auto scale = load<Reals>(panel_scales + first), offset = load<Reals>(panel_offsets + first);
      for (int left = std::min(span, patch.depths - d); left > 0; left -= Codes::kPerLane, ++words) {
        typename Codes::Split split;
        decoder.template split<true>(*words, split);
        Codes::mark(seen, *words);
        TILEWRIGHT_UNROLL
        for (int n = 0; n < Codes::kPerLane; n += kPack, next += kPanelLanes) {
          Reals values[kPack];
          TILEWRIGHT_UNROLL
          for (int p = 0; p < kPack; ++p) values[p] = multiply_add(decoder.value(split, n + p), scale, offset);
          store(next, words_across(values));
        }
      }
    }
    // One NaN is enough for a column, and all ones is a NaN in every format.
    if constexpr (Codes::kHasNan) store(to, load<Masks>(to) | Codes::nan_lanes(seen));
  }

  template <Scaling Kind>
  TILEWRIGHT_INLINE void copy_column(int index, const Patch patch, Word* const to) const {
    const Codes decoder = codes;
    const int group_shift = shift;
    const Bits lane_groups = lane_numbers<Bits>() * kPerLane >> group_shift;
    const Real* own_scales = buffers.scales + (index - strip_scales_) * buffers.stride;
    const Real* own_offsets = buffers.offsets + (index - strip_scales_) * buffers.stride;
    const char* from = column(index) + patch.depth / kPerByte;
    Word* next = to;
    CodeBytes seen{};
    for (int d = patch.depth, end = d + patch.depths; d < end; d += kStep, from += sizeof(Bits)) {
      const Bits words = d + kStep <= end ? load<Bits>(from) : load_few(from, end - d);
      const auto factor = [&](const Real* list) __attribute__((always_inline)) {
        return Kind == Scaling::OnePerStep ? splat<Reals>(list[d >> group_shift])
                                           : look_up(load<Reals>(list + (d >> group_shift)), lane_groups);
      };
      const Reals scale = factor(own_scales), offset = factor(own_offsets);
      typename Codes::Split split;
      if (Kind != Scaling::None) decoder.template split<true>(words, split);
      Codes::mark(seen, words);
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kPerLane / kPack; ++n, next += kStripColumns * kLanes) {
        if constexpr (Kind == Scaling::None) {
          store(next, decoder.plain_word(words, n));
        } else if constexpr (Kind == Scaling::OnePerStep && Codes::kGivesWords) {
          store(next, decoder.scaled(scale, offset).word(split, n));
        } else {
          store(next, step_of<kPerLane>(n, [&](int code) __attribute__((always_inline)) {
                  return multiply_add(decoder.value(split, code), scale, offset);
                }));
        }
      }
    }
    if constexpr (Codes::kHasNan) store(to, load<Masks>(to) | Codes::nan_lanes(seen));
  }

  const char* data_;
  const char* end_;
  mutable std::pair<int, int> buffered_ = {-1, -1};  ///< The first column and group
  mutable int strip_scales_ = -kLanes - 1;           ///< The first column, where the buffers hold all groups of a few
};
