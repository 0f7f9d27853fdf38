// One step of a CodeStream: kLoads vectors of each column's codes, times the activations laid out for them.
//
//   arrange(values, to)    kStep activations, as kStepWords words
//   has_several_scales()   whether to multiply as Scaling::SeveralPerStep
//   lane_depths()          with several scales in a vector, the first depth of each lane's sum
//   multiply(...)          adds to each lane's sum, in multiples of the decoder's unit. It calls `codes(column, load)`
//                          once for each vector, and `scale(column, load)` if there are scales
#pragma once

/// Codes become floats, or pairs of bf16.
template <class Codes>
class FloatSteps {
  static constexpr int kVectors = Codes::kGivesWords ? Codes::kPerLane / 2 : Codes::kPerLane;
  static constexpr int kLoadDepths = Codes::kPerLane * kLanes;

 public:
  using Decoder = Codes;
  static constexpr bool kRoundsActivations = false;
  static constexpr int kFewRows = 12;
  static constexpr int kLoads = Codes::kPerLane == 4 && kVectorBytes >= 32 ? 128 / kLoadDepths : 1;
  static constexpr int kStep = kLoads * kLoadDepths;
  static constexpr int kStepWords = kLoads * kVectors * kLanes;

  static constexpr int columns_for(int rows, bool scaled) {
    return std::clamp(kAccumulators / rows / (scaled && kLoads == 1 ? 2 : 1), 1, 4);
  }
  TILEWRIGHT_INLINE static Bits lane_depths() { return lane_numbers<Bits>() * Codes::kPerLane; }

  explicit FloatSteps(const Weights& weights)
      : codes_(weights.quantization.packing), group_shift_(weights.group_shift()) {}

  [[nodiscard]] bool has_several_scales() const { return 1 << group_shift_ < kStep; }

  static void arrange(const Real* values, Word* to) {
    for (int n = 0; n < kLoads * kVectors; ++n) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const Real* value = values + n / kVectors * kLoadDepths + Codes::element(n % kVectors, lane);
        if constexpr (Codes::kGivesWords) {
          store(to++, load<uint32_t>(value) >> 16 | load<uint32_t>(value + kVectors));
        } else {
          store(to++, *value);
        }
      }
    }
  }

  template <Scaling Kind, int Rows, int Columns, class Load, class Scale>
  TILEWRIGHT_INLINE void multiply(const Load& codes, const Scale& scale, const Word* x,
                                  Reals (&sums)[Rows][Columns]) const {
    // What passes through memory is slow to come back, so it is split one load ahead.
    constexpr int kLead = Codes::kSplitsInMemory ? 1 : 0;
    typename Codes::Split split[kLoads][Columns];
    Reals parts[Rows][Columns];
    TILEWRIGHT_UNROLL
    for (int load = -kLead; load < kLoads; ++load) {
      TILEWRIGHT_UNROLL
      for (int c = 0; c < Columns; ++c) {
        if (load + kLead < kLoads) codes_.template split<false>(codes(c, load + kLead), split[load + kLead][c]);
      }
      if (load < 0) continue;
      const bool is_own = Kind == Scaling::SeveralPerStep;
      add(split[load], x + load * kVectors * kLanes, Kind != Scaling::None && (is_own || load == 0),
          Kind == Scaling::None ? sums : parts);
      if (Kind == Scaling::None || (!is_own && load < kLoads - 1)) continue;
      TILEWRIGHT_UNROLL
      for (int c = 0; c < Columns; ++c) {
        const Reals factor = scale(c, load);
        TILEWRIGHT_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] = multiply_add(parts[r][c], factor, sums[r][c]);
      }
    }
  }

 private:
  template <int Rows, int Columns>
  TILEWRIGHT_INLINE void add(const Codes::Split (&split)[Columns], const Word* x, bool starts,
                             Reals (&sums)[Rows][Columns]) const {
    TILEWRIGHT_UNROLL
    for (int n = 0; n < kVectors; ++n) {
      Words right[Columns];
      TILEWRIGHT_UNROLL
      for (int c = 0; c < Columns; ++c) {
        if constexpr (Codes::kGivesWords) {
          right[c] = codes_.word(split[c], n);
        } else {
          right[c] = reinterpret<Words>(codes_.value(split[c], n));
        }
      }
      TILEWRIGHT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto left = in_register(load<Words>(x + r * kStepWords + n * kLanes));
        TILEWRIGHT_UNROLL
        for (int c = 0; c < Columns; ++c) {
          const Reals sum = starts && n == 0 ? Reals{} : sums[r][c];
          if constexpr (Codes::kGivesWords) {
            sums[r][c] = dot(left, right[c], sum);
          } else {
            sums[r][c] = in_register(multiply_add(reinterpret<Reals>(left), reinterpret<Reals>(right[c]), sum));
          }
        }
        keep_order();
      }
    }
  }

  Codes codes_;
  int group_shift_;
};
