// Elementary functions. The fp32 ones are within a few units in the last place; fp64 calls the C library per lane.
// The polynomials are minimax fits of relative error, with coefficients from the constant term up.
#pragma once

template <class V>
concept Single = std::is_same_v<Element<V>, float>;

/// Adding this to a small float leaves the nearest integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23F;

template <class V, class... Rest>
TILEWRIGHT_INLINE V polynomial(V x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<V>(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat<V>(first));
  }
}

/// NaN passes through.
template <class V>
TILEWRIGHT_INLINE V clamp_magnitude(V x, Element<V> limit) {
  return minimum(splat<V>(limit), maximum(splat<V>(-limit), x));
}

template <class V>
TILEWRIGHT_INLINE V round_nearest(V x) {
  // From this magnitude on, every value is an integer.
  const V whole = splat<V>(1 / std::numeric_limits<Element<V>>::epsilon());
  const V shift = x < 0 ? -whole : whole;
  return absolute(x) < whole ? (x + shift) - shift : x;
}

template <class V>
TILEWRIGHT_INLINE V round_down(V x) {
  const V nearest = round_nearest(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
TILEWRIGHT_INLINE V square_root(V x) {
  return per_lane(x, [](Element<V> a) { return std::sqrt(a); });
}

/// 2^f for |f| <= 1/2.
template <Single V>
TILEWRIGHT_INLINE V exp2_fraction(V f) {
  return polynomial(f, 1.F, 0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151276F, 0.00132647273F);
}

/// 2^(whole + fraction), in two factors so that it overflows and underflows as it should.
template <Single V>
TILEWRIGHT_INLINE V exp2_parts(V whole, V fraction) {
  const auto n = reinterpret<Like<int32_t, V>>(whole + kRounder) - std::bit_cast<int32_t>(kRounder);
  const auto half = n >> 1;
  return exp2_fraction(fraction) * reinterpret<V>((half + 127) << 23) * reinterpret<V>((n - half + 127) << 23);
}

template <class V>
TILEWRIGHT_INLINE V exponential2(V x) {
  if constexpr (Single<V>) {
    x = clamp_magnitude(x, 160);
    const V whole = (x + kRounder) - kRounder;
    return exp2_parts(whole, x - whole);
  } else {
    return per_lane(x, [](double a) { return std::exp2(a); });
  }
}

template <class V>
TILEWRIGHT_INLINE V exponential(V x) {
  if constexpr (Single<V>) {
    // The head has few bits, so its product with `whole` is exact.
    constexpr float kLn2Head = 355.F / 512;
    constexpr auto kLn2Tail = static_cast<float>(std::numbers::ln2 - kLn2Head);
    x = clamp_magnitude(x, 110);
    const V whole = multiply_add(x, splat<V>(std::numbers::log2e_v<float>), splat<V>(kRounder)) - kRounder;
    const V rest = multiply_add(whole, splat<V>(-kLn2Tail), multiply_add(whole, splat<V>(-kLn2Head), x));
    return exp2_parts(whole, rest * std::numbers::log2e_v<float>);
  } else {
    return per_lane(x, [](double a) { return std::exp(a); });
  }
}

/// 2^(x * factor) for a softmax, where the exponent is at most 0. Results below 2^-90 are zero: they cannot affect
/// a sum that holds a 1, and subnormal products would slow the matrix product that follows.
/// With MayRound, 13 bits will do where the weights are rounded to bf16 anyway.
template <bool MayRound = false, class V>
TILEWRIGHT_INLINE V softmax_weight(V x, V factor) {
  if constexpr (Single<V>) {
    constexpr float kBiased = kRounder + 127;
    const V biased = multiply_add(x, factor, splat<V>(kBiased));
    const V f = multiply_add(x, factor, kBiased - biased);
    const V power = reinterpret<V>(reinterpret<Like<uint32_t, V>>(biased) << 23);
    const V fraction = MayRound && kCoarseProbabilities ? polynomial(f, 1.F, 0.693282928F, 0.242210966F, 0.0550089315F)
                                                        : exp2_fraction(f);
    return biased < kBiased - 90 ? V{} : fraction * power;
  } else {
    return exponential2(x * factor);
  }
}

template <bool Base2, class V>
TILEWRIGHT_INLINE V logarithm(V x) {
  if constexpr (Single<V>) {
    using Ints = Like<int32_t, V>;
    constexpr float kHuge = std::numeric_limits<float>::infinity();
    constexpr auto kRootHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
    const auto subnormal = x < std::numeric_limits<float>::min();
    const Ints bits = reinterpret<Ints>(absolute(subnormal ? x * 0x1p23F : x)) - kRootHalf;
    const V exponent = convert<float>((bits >> 23) - (subnormal & 23));
    const V f = reinterpret<V>((bits & 0x7FFFFF) + kRootHalf) - 1;
    // log(1 + f) = 2 atanh(s), arranged so that the exact f is the leading term.
    const V s = f / (f + 2);
    const V z = s * s;
    const V log_mantissa = multiply_add(s, multiply_add(z, polynomial(z, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9), -f), f);
    const V result = Base2 ? multiply_add(log_mantissa, splat<V>(std::numbers::log2e_v<float>), exponent)
                           : multiply_add(exponent, splat<V>(std::numbers::ln2_v<float>), log_mantissa);
    const V undefined = x == 0 ? splat<V>(-kHuge) : splat<V>(std::numeric_limits<float>::quiet_NaN());
    return x > 0 ? (x < kHuge ? result : x) : undefined;
  } else {
    return per_lane(x, [](double a) { return Base2 ? std::log2(a) : std::log(a); });
  }
}

template <class V>
TILEWRIGHT_INLINE V hyperbolic_tangent(V x) {
  if constexpr (Single<V>) {
    // The fit passes 1 before z stops growing, so large inputs give exactly 1.
    const V z = minimum(x * x, splat<V>(100));
    const V above = polynomial(z, 1.F, 0.133775011F, 0.00349129203F, 2.05341214e-05F, 1.32429054e-08F);
    const V below = polynomial(z, 1.F, 0.467108213F, 0.0258609202F, 0.000327842372F, 7.73248154e-07F);
    return clamp_magnitude(x * above / below, 1);
  } else {
    return per_lane(x, [](double a) { return std::tanh(a); });
  }
}

template <class V>
TILEWRIGHT_INLINE V error_function(V x) {
  if constexpr (Single<V>) {
    const V z = minimum(x * x, splat<V>(18.5F));
    const V above = polynomial(z, 1.F, 0.170984487F, 0.0469872926F, 0.00341766167F, 0.000251532636F, 1.76348517e-06F);
    const V below = polynomial(z, 1.F, 0.504317307F, 0.115096266F, 0.0151539358F, 0.00117875947F, 3.74130514e-05F);
    return clamp_magnitude(x * (2 * std::numbers::inv_sqrtpi_v<float>)*above / below, 1);
  } else {
    return per_lane(x, [](double a) { return std::erf(a); });
  }
}

template <bool Cosine, class V>
TILEWRIGHT_INLINE V sinusoid(V x) {
  const auto exact = [](double a) { return static_cast<Element<V>>(Cosine ? std::cos(a) : std::sin(a)); };
  if constexpr (Single<V>) {
    // Pi in three parts. The first two have so few bits that their products with `turns` are exact below the limit.
    constexpr float kLimit = 8192;
    constexpr float kHead = 201.F / 64;
    constexpr float kMiddle = 2029.F / (1 << 21);
    constexpr auto kTail = static_cast<float>(std::numbers::pi - kHead - kMiddle);
    constexpr float kPhase = Cosine ? 0.5F : 0.F;
    const V rounded = multiply_add(x, splat<V>(std::numbers::inv_pi_v<float>), splat<V>(kPhase)) + kRounder;
    const V turns = kPhase - (rounded - kRounder);
    const V r = multiply_add(turns, splat<V>(kTail),
                             multiply_add(turns, splat<V>(kMiddle), multiply_add(turns, splat<V>(kHead), x)));
    const V z = r * r;
    const V sine = multiply_add(r * z, polynomial(z, -0.166666592F, 0.00833305533F, -0.00019808753F, 2.6042e-06F), r);
    using Raw = Like<uint32_t, V>;
    const V result = reinterpret<V>(reinterpret<Raw>(sine) ^ reinterpret<Raw>(rounded) << 31);
    const auto large = absolute(x) > kLimit;
    return any(large) ? (large ? per_lane(x, exact) : result) : result;
  } else {
    return per_lane(x, exact);
  }
}
