// Steps of 4-bit codes on AVX2, which multiplies bytes faster than it could turn them into floats. A lane's 16
// activations share an exponent, under which each is three bytes: as many bits as a float32 sum of them would keep.
#pragma once

template <class Codes>
class ByteSteps {
  static constexpr int kLimbs = 3;
  static constexpr int kPieces = 4;
  /// What each limb counts. They are the factors of a 16-bit product, which has no +32768.
  static constexpr int16_t kWeights[kLimbs] = {1, 128, -32768};

  struct Step {
    CodeBytes limbs[kLimbs][kPieces];
    Bits excess;  ///< What the bias adds to each lane
    Reals unit;
    bool has_low_limb;  ///< Half of all steps of bf16 numbers do not.
  };

 public:
  using Decoder = Codes;
  static constexpr bool kRoundsActivations = true;
  static constexpr int kFewRows = 8;
  static constexpr int kLoads = 2;
  static constexpr int kStep = 16 * kLanes;
  static constexpr int kStepWords = sizeof(Step) / sizeof(Word);

  static constexpr int columns_for(int rows, bool /*scaled*/) { return std::max(4 / rows, 1); }
  TILEWRIGHT_INLINE static Bits lane_depths() {
    return pair_up<0>(lane_numbers<Bits>(), lane_numbers<Bits>() + kLanes) * 8;
  }

  explicit ByteSteps(const Weights& weights)
      : is_paired_(1 << weights.group_shift() < kStep || weights.quantization.packing == Packing::Float4),
        factor_(weights.quantization.packing == Packing::Float4 ? 2 : 1),
        bias_(weights.quantization.packing == Packing::UInt4 ? 0 : (factor_ == 2 ? 12 : 8)) {
    for (int n = 0; n < 4 * kLanes; ++n) {
      table_[n] = static_cast<uint8_t>(factor_ * values_of(weights.quantization.packing)[n % 16] + bias_);
    }
  }

  /// Also for any e2m1, so that the other kind of step needs no table.
  [[nodiscard]] bool has_several_scales() const { return is_paired_; }

  void arrange(const Real* values, Word* to) const {
    // [half][n]: element n of each lane's word in that half of the step.
    Reals elements[kLoads][kLanes];
    std::memcpy(elements, values, sizeof(elements));
    for (auto& half : elements) transpose(half);
    Masks largest{};
    for (int n = 0; n < kLanes; ++n) {
      const Reals first = elements[0][n];
      if (is_paired_) {
        elements[0][n] = pair_up<0>(first, elements[1][n]);
        elements[1][n] = pair_up<1>(first, elements[1][n]);
      }
      for (const auto& half : elements) largest = maximum(largest, reinterpret<Masks>(absolute(half[n])));
    }
    // The largest becomes at most 255/256 of 2^22, which the limbs hold with either sign.
    const Bits exponents = maximum((reinterpret<Bits>(largest) + 0xFFFF) >> 23, splat<Bits>(22));
    const auto inverse = reinterpret<Reals>((275 - exponents) << 23);
    Bits limbs[kLimbs][kPieces] = {};
    Bits total{};
    TILEWRIGHT_UNROLL
    for (int n = 0; n < kLoads * kLanes; ++n) {
      constexpr Real kRounder = 0x1.8p23F;
      const Bits whole = reinterpret<Bits>(elements[n / kLanes][n % kLanes] * inverse + kRounder) -
                         std::bit_cast<uint32_t>(float{kRounder});
      total += whole;
      const Bits digits[kLimbs] = {whole & 0x7F, whole >> 7 & 0xFF, (0x3FFF - whole) >> 15 & 0xFF};
      TILEWRIGHT_UNROLL
      for (int limb = 0; limb < kLimbs; ++limb)
        limbs[limb][n / kLanes * 2 + n % 2] |= digits[limb] << (n % kLanes / 2 * 8);
    }
    Step& step = *reinterpret_cast<Step*>(to);
    std::memcpy(step.limbs, limbs, sizeof(limbs));
    step.excess = total * bias_;
    step.unit = reinterpret<Reals>((exponents - 21) << 23) * (1 / Codes::unit() / factor_);
    step.has_low_limb = any(limbs[0][0] | limbs[0][1] | limbs[0][2] | limbs[0][3]);
  }

  template <Scaling Kind, int Rows, int Columns, class Load, class Scale>
  TILEWRIGHT_INLINE void multiply(const Load& codes, const Scale& scale, const Word* x,
                                  Reals (&sums)[Rows][Columns]) const {
    if (Rows == 1 && !reinterpret_cast<const Step*>(x)->has_low_limb) return add<Kind, 1>(codes, scale, x, sums);
    add<Kind, 0>(codes, scale, x, sums);
  }

 private:
  template <Scaling Kind, int FirstLimb, int Rows, int Columns, class Load, class Scale>
  TILEWRIGHT_INLINE void add(const Load& codes, const Scale& scale, const Word* x, Reals (&sums)[Rows][Columns]) const {
    constexpr bool kPairs = Kind == Scaling::SeveralPerStep;
    TILEWRIGHT_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Bits first = in_register(codes(c, 0)), second = in_register(codes(c, 1));
      const Bits halves[kLoads] = {kPairs ? pair_up<0>(first, second) : first ^ bias_ * 0x11111111U,
                                   kPairs ? pair_up<1>(first, second) : second ^ bias_ * 0x11111111U};
      CodeBytes pieces[kPieces];
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kPieces; ++n) {
        pieces[n] = reinterpret<CodeBytes>(halves[n / 2] >> (n % 2 * 4) & 0x0F0F0F0F);
        if (kPairs) pieces[n] = look_up_bytes(table_, pieces[n]);
      }
      const Reals factor = scale(c, 0);
      TILEWRIGHT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Step& step = *reinterpret_cast<const Step*>(x + r * kStepWords);
        Bits total{};
        TILEWRIGHT_UNROLL
        for (int limb = FirstLimb; limb < kLimbs; ++limb) {
          Like<int16_t, CodeHalves> sum{};
          TILEWRIGHT_UNROLL
          for (int n = 0; n < kPieces; ++n) sum += multiply_byte_pairs(pieces[n], step.limbs[limb][n]);
          total += reinterpret<Bits>(multiply_short_pairs(sum, kWeights[limb]));
        }
        const Reals part = convert<Real>(reinterpret<Masks>(total - step.excess));
        sums[r][c] = in_register(multiply_add(part, factor * step.unit, sums[r][c]));
        // Or GCC would keep the limbs for the next column, in registers that it does not have.
        asm volatile("" : "+r"(x));
      }
    }
  }

  /// Words 2n and 2n + 1 of either vector come to the same lane of the two results, by a shuffle that is cheap.
  template <int Odd, class V>
  TILEWRIGHT_INLINE static V pair_up(V a, V b) {
    return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
      return __builtin_shufflevector(a, b, (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2 * kLanes + Odd)...);
    }(std::make_index_sequence<kLanes>{});
  }

  bool is_paired_;
  int factor_;  ///< Makes the codes' values whole,
  int bias_;    ///< and this keeps them from being negative.
  CodeBytes table_{};
};

template <class Codes>
using StepsOf = std::conditional_t<kVectorBytes == 32 && Codes::kPerLane == 8, ByteSteps<Codes>, FloatSteps<Codes>>;
