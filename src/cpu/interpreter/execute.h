// What each instruction computes. Integers are int32 only where range analysis has shown that none can overflow.
#pragma once

using expr::Op;
using expr::Type;

template <class Int>
class Instructions {
  using Grid = Step<Int>;
  using R = typename Grid::template Of<Real>;
  /// Programs with doubles are always wide.
  using D = typename Grid::template Of<std::conditional_t<sizeof(Int) == 8, double, Real>>;
  using I = typename Grid::template Of<Int>;
  using U = typename Grid::template Of<std::make_unsigned_t<Int>>;
  using M = typename Grid::template Of<int32_t>;
  static constexpr bool kWide = sizeof(Int) == 8;

 public:
  static void execute(const Frame& frame, int rows, void* last_destination) {
    const Routine& routine = *frame.routine;
    const std::vector<expr::Node>& nodes = routine.program.nodes;
    for (size_t n = 0; n < nodes.size(); ++n) {
      const expr::Node& node = nodes[n];
      const int count = arity(node.op);
      Grid step{{}, frame.registers + ptrdiff_t{routine.registers[n]} * frame.register_bytes, rows};
      if (last_destination != nullptr && n + 1 == nodes.size()) step.out = static_cast<char*>(last_destination);
      if (count == 0) {
        frame.values[n] = leaf(frame, node, step, routine.is_output[n]);
        continue;
      }
      int row_steps = 0;
      for (int k = 0; k < count; ++k) {
        step.in[k] = frame.values[node.operands[k]];
        row_steps |= step.in[k].row_step;
      }
      if (row_steps == 0 && !routine.is_output[n]) step.rows = 1;
      const Type type = nodes[node.operands[count - 1]].type;
      if (node.op == Op::Load) {
        frame.values[n] = load_from(frame.parameters->captures[node.slot], node.type, step);
      } else if (is_real(type)) {
        frame.values[n] = type == Type::Float ? on_reals<R>(node.op, step) : on_reals<D>(node.op, step);
      } else {
        frame.values[n] = type == Type::Int ? on_integers(node.op, step) : on_bools(node.op, step);
      }
    }
  }

 private:
  static Operand leaf(const Frame& frame, const expr::Node& node, const Grid& step, bool is_output) {
    const auto read = [&]<class T>(T fixed) {
      Source source{&fixed};
      if (node.op == Op::Input) source = frame.inputs[node.slot];
      if (node.op == Op::RowTerm) source = frame.row_terms[node.slot];
      if (node.op == Op::ColumnTerm) source = frame.column_terms[node.slot];
      return step.template read<T>(source, is_output);
    };
    const expr::Value value = expr::fixed_value(node, *frame.parameters);
    if (node.type == Type::Float) return read(static_cast<Real>(value.real()));
    if (node.type == Type::Double) return read(static_cast<Element<D>>(value.real()));
    return node.type == Type::Int ? read(static_cast<Int>(value.bits)) : read(static_cast<int32_t>(-value.bits));
  }

  static Operand load_from(const TensorView& tensor, Type type, Grid step) {
    static constexpr int64_t kZero = 0;
    const bool empty = tensor.numel() == 0;
    if (empty) step.in[0] = {reinterpret_cast<const char*>(&kZero), 0, 0};
    const void* data = empty ? &kZero : tensor.data;
    if (tensor.dtype == DType::Bool) return gather<int32_t, true>(step, static_cast<const uint8_t*>(data));
    const auto read = [&]<class T, class Stored>(T, Stored) {
      return gather<T, false>(step, static_cast<const Stored*>(data));
    };
    if (type == Type::Double) return visit_floating(tensor.dtype, [&](auto tag) { return read(Element<D>{}, tag); });
    if (is_floating(tensor.dtype)) return visit_floating(tensor.dtype, [&](auto tag) { return read(Real{}, tag); });
    return visit_integral(tensor.dtype, [&](auto tag) { return read(Int{}, tag); });
  }

  template <class V, class F>
  static Operand unary(const Grid& step, F function) {
    return step.template map<V>(function);
  }

  template <class V, class F>
  static Operand binary(const Grid& step, F function) {
    return step.template map<V, V>(function);
  }

  /// The operations that read alike for every type.
  template <class V>
  static Operand on_any(Op op, const Grid& step) {
    switch (op) {
      case Op::Equal: return binary<V>(step, [](V a, V b) { return convert<int32_t>(a == b); });
      case Op::Less: return binary<V>(step, [](V a, V b) { return convert<int32_t>(a < b); });
      case Op::LessEqual: return binary<V>(step, [](V a, V b) { return convert<int32_t>(a <= b); });
      default: return step.template map<M, V, V>([](M mask, V a, V b) { return select(mask, a, b); });
    }
  }

  /// Also for unsigned integers, which wrap.
  template <class V>
  static Operand arithmetic(Op op, const Grid& step) {
    switch (op) {
      case Op::Neg: return unary<V>(step, [](V x) { return -x; });
      case Op::Add: return binary<V>(step, [](V a, V b) { return a + b; });
      case Op::Sub: return binary<V>(step, [](V a, V b) { return a - b; });
      default: return binary<V>(step, [](V a, V b) { return a * b; });
    }
  }

  template <class V>
  static Operand bitwise(Op op, const Grid& step) {
    switch (op) {
      case Op::Not: return unary<V>(step, [](V x) { return ~x; });
      case Op::And: return binary<V>(step, [](V a, V b) { return a & b; });
      case Op::Or: return binary<V>(step, [](V a, V b) { return a | b; });
      case Op::Xor: return binary<V>(step, [](V a, V b) { return a ^ b; });
      default: return on_any<V>(op, step);
    }
  }

  static Operand on_bools(Op op, const Grid& step) {
    return op == Op::ToInt ? unary<M>(step, [](M x) { return convert<Int>(-x); }) : bitwise<M>(op, step);
  }

  /// Doubles hold the quotient of two int32 closely enough to floor it, and they divide in vectors.
  TILEWRIGHT_INLINE static I narrow_quotient(I a, I b) {
    const I divisor = b == 0 ? splat<I>(1) : b;
    const I truncated = convert<Int>(convert<double>(a) / convert<double>(divisor));
    const I rest = a - truncated * divisor;
    return b == 0 ? I{} : truncated + ((rest != 0) & ((rest ^ divisor) < 0));
  }

  static Operand on_integers(Op op, const Grid& step) {
    constexpr int kTopBit = 8 * sizeof(Int) - 1;
    if (is_wrap(op)) {
      const auto [low, high] = expr::get_wrap_range(op);
      const U bias = splat<U>(static_cast<Element<U>>(low));
      const U bits = splat<U>(static_cast<Element<U>>(high - low));
      return unary<U>(step, [bias, bits](U x) { return ((x - bias) & bits) + bias; });
    }
    switch (op) {
      case Op::Neg:
      case Op::Add:
      case Op::Sub:
      case Op::Mul: return arithmetic<U>(op, step);
      case Op::ToFloat: return unary<I>(step, [](I x) { return convert<Real>(x); });
      case Op::ToDouble: return unary<I>(step, [](I x) { return convert<Element<D>>(x); });
      case Op::Abs: return unary<I>(step, [](I x) { return x < 0 ? I(-U(x)) : x; });
      case Op::Min: return binary<I>(step, [](I a, I b) { return minimum(a, b); });
      case Op::Max: return binary<I>(step, [](I a, I b) { return maximum(a, b); });
      case Op::WrapIndex:
        return binary<I>(step, [](I at, I size) { return maximum(minimum(at + (size & (at < 0)), size - 1), I{}); });
      case Op::FloorDiv:
        return binary<I>(step,
                         [](I a, I b) { return kWide ? per_lane(a, b, expr::floor_divide) : narrow_quotient(a, b); });
      case Op::Mod:
        return binary<I>(step, [](I a, I b) {
          return kWide ? per_lane(a, b, expr::modulo) : I(U(a) - U(narrow_quotient(a, b)) * U(b)) & (b != 0);
        });
      case Op::Pow: return binary<I>(step, [](I a, I b) { return per_lane(a, b, expr::integer_power); });
      case Op::ShiftLeft: return binary<U>(step, [](U a, U n) { return n > kTopBit ? U{} : a << (n & kTopBit); });
      case Op::ShiftRight: return binary<I>(step, [](I a, I n) { return a >> I(minimum(U(n), splat<U>(kTopBit))); });
      default: return bitwise<I>(op, step);
    }
  }

  TILEWRIGHT_INLINE static R round_to_bfloat16(R x) {
    const auto bits = reinterpret<Like<uint32_t, R>>(convert<float>(x));
    const R nearest_even = convert<Real>(reinterpret<Like<float, R>>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000));
    return is_nan(x) ? x : nearest_even;
  }

  TILEWRIGHT_INLINE static R round_to_float16(R x) {
    using Floats = Like<float, R>;
    using FloatBits = Like<uint32_t, R>;
    const auto bits = reinterpret<FloatBits>(convert<float>(x));
    const Floats magnitude = minimum(splat<Floats>(0x1p16F), reinterpret<Floats>(bits & 0x7FFFFFFF));
    // The unit in the last place of `magnitude + shift` is that of float16, so the addition does the rounding.
    const Floats shift =
        maximum(reinterpret<Floats>(reinterpret<FloatBits>(magnitude) & 0x7F800000) * 0x1p13F, splat<Floats>(0.5F));
    const Floats nearest_even = (magnitude + shift) - shift;
    const Floats result = nearest_even > 65504.F ? splat<Floats>(std::numeric_limits<float>::infinity()) : nearest_even;
    return convert<Real>(reinterpret<Floats>(reinterpret<FloatBits>(result) | (bits & 0x80000000)));
  }

  template <class V>
  TILEWRIGHT_INLINE static I truncate(V x) {
    if constexpr (!kWide) return convert<Int>(x);
    I result{};
    for (int lane = 0; lane < kLanesOf<V>; ++lane) result[lane] = static_cast<Int>(expr::saturate_to_int(x[lane]));
    return result;
  }

  /// One factor will do for the power of two: what would underflow vanishes beside the 1.
  template <class V>
  TILEWRIGHT_INLINE static V logistic(V a, V x) {
    if constexpr (Single<V>) {
      constexpr float kBiased = kRounder + 127;
      constexpr float kHead = std::numbers::log2e_v<float>;
      constexpr auto kTail = static_cast<float>(std::numbers::log2e - kHead);
      // At the lower limit the power is 2^128, whose bits are those of infinity.
      x = minimum(splat<V>(30), maximum(splat<V>(-88.7F), x));
      const V biased = multiply_add(x, splat<V>(-kHead), splat<V>(kBiased));
      const V fraction = multiply_add(x, splat<V>(-kTail), multiply_add(x, splat<V>(-kHead), kBiased - biased));
      const V power = reinterpret<V>(reinterpret<Like<uint32_t, V>>(biased) << 23);
      return a / multiply_add(exp2_fraction(fraction), power, splat<V>(1));
    } else {
      return a / (1 + exponential(-x));
    }
  }

  template <class V>
  static Operand on_reals(Op op, const Grid& step) {
    switch (op) {
      case Op::Neg:
      case Op::Add:
      case Op::Sub:
      case Op::Mul: return arithmetic<V>(op, step);
      case Op::Div: return binary<V>(step, [](V a, V b) { return a / b; });
      case Op::MulAdd: return step.template map<V, V, V>([](V a, V b, V c) { return multiply_add(a, b, c); });
      case Op::Min: return binary<V>(step, [](V a, V b) { return is_nan(a) ? a : minimum(a, b); });
      case Op::Max: return binary<V>(step, [](V a, V b) { return is_nan(a) ? a : maximum(a, b); });
      case Op::ToInt: return unary<V>(step, [](V x) { return truncate(x); });
      case Op::ToFloat: return unary<V>(step, [](V x) { return convert<Real>(x); });
      case Op::ToDouble: return unary<V>(step, [](V x) { return convert<Element<D>>(x); });
      case Op::RoundToFloat16: return unary<R>(step, [](R x) { return round_to_float16(x); });
      case Op::RoundToBFloat16: return unary<R>(step, [](R x) { return round_to_bfloat16(x); });
      case Op::RoundToFloat32: return unary<R>(step, [](R x) { return convert<Real>(convert<float>(x)); });
      case Op::Abs: return unary<V>(step, [](V x) { return absolute(x); });
      case Op::Floor: return unary<V>(step, [](V x) { return round_down(x); });
      case Op::Round: return unary<V>(step, [](V x) { return round_nearest(x); });
      case Op::Sqrt: return unary<V>(step, [](V x) { return square_root(x); });
      case Op::Exp: return unary<V>(step, [](V x) { return exponential(x); });
      case Op::Exp2: return unary<V>(step, [](V x) { return exponential2(x); });
      case Op::Log: return unary<V>(step, [](V x) { return logarithm<false>(x); });
      case Op::Log2: return unary<V>(step, [](V x) { return logarithm<true>(x); });
      case Op::Sin: return unary<V>(step, [](V x) { return sinusoid<false>(x); });
      case Op::Cos: return unary<V>(step, [](V x) { return sinusoid<true>(x); });
      case Op::Tanh: return unary<V>(step, [](V x) { return hyperbolic_tangent(x); });
      case Op::Erf: return unary<V>(step, [](V x) { return error_function(x); });
      case Op::Logistic: return binary<V>(step, [](V a, V x) { return logistic(a, x); });
      case Op::Fmod:
        return binary<V>(step, [](V a, V b) { return per_lane(a, b, [](auto x, auto y) { return std::fmod(x, y); }); });
      case Op::Pow:
        return binary<V>(step, [](V a, V b) { return per_lane(a, b, [](auto x, auto y) { return std::pow(x, y); }); });
      default: return on_any<V>(op, step);
    }
  }
};

inline void execute(const Frame& frame, int rows, void* last_destination) {
  // fp64 is for checking results, so it does without the faster integers.
  using Narrow = std::conditional_t<std::is_same_v<Real, double>, int64_t, int32_t>;
  if (frame.wide) return Instructions<int64_t>::execute(frame, rows, last_destination);
  Instructions<Narrow>::execute(frame, rows, last_destination);
}
