// One instruction's loop over the grid, whatever it computes.
#pragma once

/// An instruction with its operands found and its register chosen.
template <class Int>
struct Step {
  /// As many lanes as the widest type has, so that no vector is wider than the hardware's.
  static constexpr int kStepLanes = kVectorBytes / std::max(sizeof(Int), sizeof(Real));
  static constexpr int kVectors = kPanelLanes / kStepLanes;
  template <class T>
  using Of = Vector<T, kStepLanes>;

  Operand in[3];
  char* out;
  int rows;  ///< 1 where the result is the same for all rows.

  template <class V>
  [[nodiscard]] Operand result() const {
    return {out, rows > 1 ? static_cast<int>(kVectors * sizeof(V)) : 0, sizeof(V)};
  }

  /// Applies a function of one, two or three vectors.
  template <class A, class B = void, class C = void, class F>
  [[nodiscard, gnu::noinline]] Operand map(F function) const {
    Operand a = in[0];
    Operand b = in[1];
    Operand c = in[2];
    const auto compute = [&](ptrdiff_t v) __attribute__((always_inline)) {
      const auto first = load<A>(a.data + v * a.vector_step);
      if constexpr (std::is_void_v<B>) {
        return function(first);
      } else if constexpr (std::is_void_v<C>) {
        return function(first, load<B>(b.data + v * b.vector_step));
      } else {
        return function(first, load<B>(b.data + v * b.vector_step), load<C>(c.data + v * c.vector_step));
      }
    };
    using Result = decltype(compute(0));
    char* to = out;
    for (int r = rows; r > 0; --r, to += kVectors * sizeof(Result)) {
      for (int first = 0; first < kVectors; first += kPanelVectors) {
        // With the stores last, the compiler can interleave the long chains of functions such as tanh.
        Result results[kPanelVectors];
        TILEWRIGHT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) results[v] = compute(first + v);
        TILEWRIGHT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) store(to + (first + v) * sizeof(Result), results[v]);
      }
      a.data += a.row_step;
      if constexpr (!std::is_void_v<B>) b.data += b.row_step;
      if constexpr (!std::is_void_v<C>) c.data += c.row_step;
    }
    return result<Result>();
  }

  /// A leaf of elements of type T. Only an output is copied out to the whole grid.
  template <class T>
  [[nodiscard]] Operand read(Source source, bool is_output) const {
    using V = Of<T>;
    const auto* data = static_cast<const char*>(source.data);
    const bool by_row = source.layout == Source::Layout::PerRow || source.layout == Source::Layout::Grid;
    if (source.layout >= Source::Layout::PerLane) {
      const Operand in_place{data, by_row ? static_cast<int>(kPanelLanes * sizeof(T)) : 0, sizeof(V)};
      return is_output ? Step{{in_place}, out, rows}.template map<V>([](V x) { return x; }) : in_place;
    }
    const int count = by_row || is_output ? rows : 1;
    const int copies = is_output ? kVectors : 1;
    char* to = out;
    for (int r = 0; r < count; ++r, data += by_row ? sizeof(T) : 0) {
      for (int v = 0; v < copies; ++v, to += sizeof(V)) store(to, splat<V>(load<T>(data)));
    }
    return is_output ? result<V>() : Operand{out, by_row ? static_cast<int>(sizeof(V)) : 0, 0};
  }
};
