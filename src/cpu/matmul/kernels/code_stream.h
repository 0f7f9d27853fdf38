// Products of a few rows with codes, which are multiplied as they are decoded. Scales apply to partial sums, and a
// group's offset multiplies the sum of its activations.
#pragma once

template <class Steps>
class CodeStream {
  using Codes = Steps::Decoder;
  using Reader = QuantizedWeights<Codes>;
  static constexpr int kStep = Steps::kStep;
  static constexpr int kStepWords = Steps::kStepWords;

 public:
  static constexpr int kFewRows = Steps::kFewRows;

  /// Only 4-bit codes can have several scales in a vector.
  static bool takes(const Weights& weights) {
    return weights.is_packed() || !weights.quantization.scales || 1 << weights.group_shift() >= kStep / Steps::kLoads;
  }

  /// How many words `x` must have for each row.
  static int64_t words_for(const Weights& weights) {
    return ceil_div(weights.depth(), kStep) * kStepWords + ScaleReader::padded(weights.quantization.scales) +
           static_cast<int64_t>(sizeof(RowOutliers) / sizeof(Word));
  }

  CodeStream(const Reader& reader, const Weights& weights, Word* x, int rows)
      : steps_(weights),
        reader_(reader),
        x_(x),
        totals_(reinterpret_cast<Real*>(x + rows * ceil_div(weights.depth(), kStep) * kStepWords)),
        outliers_(reinterpret_cast<RowOutliers*>(totals_ + rows * reader.buffers.stride)),
        rows_(rows),
        depth_(static_cast<int>(weights.depth())) {}

  /// As [step][row], then each row's sums of groups, and then its outliers. False if a number is too large for this
  /// way, or a row has too many outliers.
  [[nodiscard]] bool arrange(const Rows& rows) const {
    // Codes meet x before their scales do, and apart from their offsets. So sums might overflow, and infinities cancel.
    constexpr Real kLargest = 0x1p64F;
    const int span = std::min(kStep, 1 << reader_.shift);
    for (int r = 0; r < rows.count; ++r) {
      Word* to = x_ + r * kStepWords;
      Real* totals = totals_ + r * reader_.buffers.stride;
      if (reader_.has_offsets) std::memset(totals, 0, reader_.buffers.stride * sizeof(Real));
      outliers_[r].count = 0;
      const Real threshold =
          Steps::kRoundsActivations || reader_.has_offsets ? RowOutliers::find_threshold(rows, r) : kInfinity;
      const auto limit = splat<Reals>(std::min(kLargest, threshold));
      for (int d = 0; d < depth_; d += kStep, to += rows_ * kStepWords) {
        Real values[kStep];
        visit_activations(rows.dtype, [&]<class T>(T) {
          for (int n = 0; n < kStep; n += kLanes) store(values + n, load_reals(rows.row<T>(r) + d + n, depth_ - d - n));
        });
        decltype(Reals{} < Reals{}) is_large{};
        for (int n = 0; n < kStep; n += kLanes) is_large |= ~(absolute(load<Reals>(values + n)) <= limit);
        if (any(is_large)) [[unlikely]] {
          const bool is_in_range = std::ranges::all_of(values, [](Real value) { return std::abs(value) < kLargest; });
          if (!is_in_range || !outliers_[r].extract(values, d, threshold)) return false;
        }
        steps_.arrange(values, to);
        for (int n = 0; reader_.has_offsets && n < std::min(kStep, depth_ - d); n += span) {
          Reals sum{};
          for (int v = 0; v < span; v += kLanes) sum += load<Reals>(values + n + v);
          Real* total = totals + ((d + n) >> reader_.shift);
          store(total, load<Real>(total) + sum_lanes(sum));
        }
      }
    }
    return true;
  }

  /// Prefetchers do best on a few long streams. So a block is kLanes columns from each quarter of the task.
  void run(int first_column, int columns, Sums sums) {
    last_column_ = first_column + columns - 1;
    apart_ = static_cast<int>(round_up(ceil_div(columns, kStreams), kLanes));
    // Several rows' part of a chunk stays in the first-level cache for all the columns of a block.
    const int64_t chunks =
        rows_ == 1 ? 1 : ceil_div(reinterpret_cast<char*>(totals_) - reinterpret_cast<char*>(x_), 20480);
    const auto chunk = static_cast<int>(round_up(ceil_div(depth_, chunks), kStep));
    const Real unit = reader_.is_scaled ? 1 : Codes::unit();
    for (block_ = first_column; block_ < first_column + apart_; block_ += kLanes) {
      for (int slot = 0; slot < kBlock; slot += kLanes) start_sums(slot);
      for (int begin = 0; begin < depth_; begin += chunk) add_chunk(begin, std::min(begin + chunk, depth_));
      for (int slot = 0; slot < kBlock && column_in(slot) <= last_column_; slot += kLanes) {
        for (int row = 0; row < rows_; ++row) {
          Reals total = sum_each(partial_[row][slot / kLanes]) * unit;
          if constexpr (!Codes::kHasNan) {
            if (outliers_[row].count > 0) total += multiply_outliers(outliers_[row], slot);
          }
          store(sums[row] + (column_in(slot) - first_column), total);
        }
      }
    }
  }

 private:
  static constexpr int kBlock = ScaleBuffers::kColumns;
  static constexpr int kStreams = kBlock / kLanes;

  [[nodiscard]] int column_in(int slot) const { return block_ + slot / kLanes * apart_ + slot % kLanes; }
  Reals& partial(int row, int slot) { return partial_[row][slot / kLanes][slot % kLanes]; }

  /// For kLanes slots, whose scales it also reads.
  void start_sums(int first) {
    const ptrdiff_t stride = reader_.buffers.stride;
    const Real* offsets = reader_.buffers.offsets + first * stride;
    reader_.read_all_groups(column_in(first), first);
    const ptrdiff_t groups = reader_.has_offsets ? stride - kLanes : 0;
    for (int row = 0; row < rows_; ++row) {
      Reals sums[kLanes] = {};
      for (int g = 0; g < groups; g += kLanes) {
        const auto totals = load<Reals>(totals_ + row * stride + g);
        TILEWRIGHT_UNROLL
        for (int c = 0; c < kLanes; ++c) sums[c] = multiply_add(load<Reals>(offsets + c * stride + g), totals, sums[c]);
      }
      TILEWRIGHT_UNROLL
      for (int c = 0; c < kLanes; ++c) partial(row, first + c) = sums[c];
    }
  }

  /// With the columns of kLanes slots.
  [[nodiscard, gnu::noinline]] Reals multiply_outliers(const RowOutliers& outliers, int first_slot) const {
    Reals total{};
    for (const auto [depth, value] : std::span(outliers.items, outliers.count)) {
      Bits bytes{};
      Reals scales{}, offsets{};
      for (int lane = 0; lane < kLanes; ++lane) {
        const char* column = reader_.column(std::min(column_in(first_slot) + lane, last_column_));
        const ptrdiff_t group = (first_slot + lane) * reader_.buffers.stride + (depth >> reader_.shift);
        bytes[lane] = static_cast<uint8_t>(column[depth / Reader::kPerByte]);
        scales[lane] = reader_.buffers.scales[group];
        offsets[lane] = reader_.buffers.offsets[group];
      }
      typename Codes::Split split;
      reader_.codes.template split<true>(bytes >> (depth % Reader::kPerByte * 4), split);
      total = multiply_add(multiply_add(reader_.codes.value(split, 0), scales, offsets), splat<Reals>(value), total);
    }
    return total;
  }

  void add_chunk(int begin, int end) {
    for (int row = 0; row < rows_; row += kStreamRows) {
      with_constant(rows_ - row, [&](auto count) {
        if constexpr (Codes::kPerLane == 8 || Steps::kLoads > 1) {
          if (steps_.has_several_scales()) return add<Scaling::SeveralPerStep, count>(row, begin, end);
        }
        if constexpr (Codes::kPerLane == 4 && !std::is_same_v<Codes, UInt8Codes>) {
          if (!reader_.is_scaled) return add<Scaling::None, count>(row, begin, end);
        }
        add<Scaling::OnePerStep, count>(row, begin, end);
      });
    }
  }

  template <Scaling Kind, int Rows>
  [[gnu::noinline]] void add(int row, int begin, int end) {
    constexpr int kColumns = std::bit_floor(unsigned{Steps::columns_for(Rows, Kind != Scaling::None)});
    constexpr int kApart = kBlock / kColumns;
    constexpr size_t kStepBytes = Steps::kLoads * sizeof(Bits);
    const Steps steps = steps_;
    const int shift = reader_.shift - (Reader::kPerByte - 1);
    const ptrdiff_t x_step = rows_ * kStepWords;
    const ptrdiff_t scale_stride = reader_.buffers.stride * kApart;
    const Bits lane_groups = Steps::lane_depths() >> reader_.shift;
    const size_t bytes = end / Reader::kPerByte;
    // Whole columns follow each other in memory. Chunks do not, and so many of them cover its latency.
    const ptrdiff_t ahead =
        end - begin == depth_ ? 512 : reader_.stride * ceil_div(2048 / kColumns * Reader::kPerByte, end - begin);
    CodeBytes seen{};
    for (int first = 0; first < kApart && column_in(first) <= last_column_; ++first) {
      const char* from[kColumns];
      Reals sums[Rows][kColumns];
      TILEWRIGHT_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        from[c] = reader_.column(std::min(column_in(first + c * kApart), last_column_));
        TILEWRIGHT_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] = partial(row + r, first + c * kApart);
      }
      const Real* scales = reader_.buffers.scales + first * reader_.buffers.stride;
      const Word* x = x_ + begin / kStep * x_step + row * kStepWords;
      Bits tails[kColumns][Steps::kLoads];
      for (size_t at = begin / Reader::kPerByte, byte = at; at < bytes; at += kStepBytes, byte += kStepBytes) {
        if (at + kStepBytes > bytes) [[unlikely]] {
          TILEWRIGHT_UNROLL
          for (int c = 0; c < kColumns; ++c)
            from[c] = copy_tail(from[c] + at, static_cast<int>(bytes - at), ahead, tails[c]);
          byte = 0;
        }
        const auto codes = [&](int c, int vector) __attribute__((always_inline)) {
          const char* source = from[c] + byte + vector * sizeof(Bits);
          if (vector * sizeof(Bits) % 64 == 0) __builtin_prefetch(source + ahead);
          const auto loaded = in_register(load<Bits>(source));
          Codes::mark(seen, loaded);
          return loaded;
        };
        const auto scale = [&](int c, int vector) __attribute__((always_inline)) {
          const Real* own = scales + c * scale_stride;
          if constexpr (Kind == Scaling::OnePerStep) return splat<Reals>(own[at >> shift]);
          if constexpr (Codes::kPerLane == 8) return look_up(load<Reals>(own + (at >> shift)), lane_groups);
          return splat<Reals>(own[(at + vector * sizeof(Bits)) >> shift]);
        };
        steps.template multiply<Kind>(codes, scale, x, sums);
        x += x_step;
      }
      TILEWRIGHT_UNROLL
      for (int n = 0; n < Rows * kColumns; ++n)
        partial(row + n / kColumns, first + n % kColumns * kApart) = sums[n / kColumns][n % kColumns];
    }
    if (Codes::kHasNan && any(Codes::nan_lanes(seen))) spoil_columns_with_nan();
  }

  TILEWRIGHT_INLINE const char* copy_tail(const char* from, int bytes, ptrdiff_t ahead,
                                          Bits (&to)[Steps::kLoads]) const {
    __builtin_prefetch(from + ahead);
    TILEWRIGHT_UNROLL
    for (int n = 0; n < Steps::kLoads; ++n, from += sizeof(Bits), bytes -= sizeof(Bits))
      to[n] = reader_.load_few(from, bytes * Reader::kPerByte);
    return reinterpret_cast<const char*>(to);
  }

  [[gnu::noinline, gnu::cold]] void spoil_columns_with_nan() {
    for (int slot = 0; slot < kBlock && column_in(slot) <= last_column_; ++slot) {
      CodeBytes seen{};
      for (int d = 0; d < depth_; d += Reader::kStep)
        Codes::mark(seen, reader_.load_few(reader_.column(column_in(slot)) + d, depth_ - d));
      for (int row = 0; any(Codes::nan_lanes(seen)) && row < rows_; ++row) {
        partial(row, slot) = splat<Reals>(std::numeric_limits<Real>::quiet_NaN());
      }
    }
  }

  Reals partial_[kFewRows][kStreams][kLanes];  // NOLINT(*-member-init): each block sets those that it uses
  Steps steps_;
  const Reader& reader_;
  Word* x_;
  Real* totals_;
  RowOutliers* outliers_;
  int rows_;
  int depth_;
  int block_ = 0;
  int apart_ = 0;
  int last_column_ = 0;
};
