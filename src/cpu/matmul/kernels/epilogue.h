// What becomes of a task's sums: see matmul::Epilogue.
#pragma once

template <int Half, size_t... Lane>
TILEWRIGHT_INLINE Reals by_turns(Reals a, Reals b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
}

/// Rounding two vectors at once takes one instruction where there are bf16 products, and elsewhere saves shuffles.
template <class T>
TILEWRIGHT_INLINE void store_two(T* to, Reals first, Reals second) {
  if constexpr (kPack == 2) {
    const Reals both[2] = {first, second};
    store(to, load_words(reinterpret_cast<const Real*>(both)));
  } else {
    const auto rounded = [](Reals x) {
      const auto bits = reinterpret<Bits>(convert<float>(x));
      return (bits + 0x7FFF + (bits >> 16 & 1)) | reinterpret<Bits>(is_nan(convert<float>(x)));
    };
    store(to, rounded(every_other<0>(first, second)) >> 16 | (rounded(every_other<1>(first, second)) & 0xFFFF0000));
  }
}

template <class T>
TILEWRIGHT_INLINE void store_row(T* to, const Real* from, int count, Real factor) {
  int c = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; c + 2 * kLanes <= count; c += 2 * kLanes)
      store_two(to + c, load<Reals>(from + c) * factor, load<Reals>(from + c + kLanes) * factor);
  }
  for (; c < count; c += kLanes) store_reals(to + c, load<Reals>(from + c) * factor, count - c);
}

/// Goes through each row in pieces that suit the gate's interpreter.
template <class T>
class Finisher {
 public:
  Finisher(const ProductJob& job, Arena& arena)
      : job_(job),
        product_(job.product),
        half_(product_.halves == GateLayout::Single ? 0
                                                    : product_.weights.columns() / (product_.pairs_columns() ? 2 : 1)),
        interleaved_(product_.halves == GateLayout::Interleaved) {
    if (product_.gate == nullptr) return;
    const bool forward = product_.epilogue == matmul::Epilogue::Gate;
    machine_.emplace(*product_.gate, forward ? GatePass::Value : GatePass::Slopes, product_.input.view.dtype, arena);
  }

  /// With concatenated halves, the second lies `second` columns after the first.
  [[gnu::noinline]] void run(const ProductTask& task, Sums sums, int second) {
    for (int row = 0; row < task.rows; ++row) {
      const int position = task.first + row;
      const auto weight = static_cast<Real>(product_.weighted ? job_.groups[position].weight : 1);
      for (int c = 0; c < task.columns; c += kPiece) {
        const Piece piece{task.expert, position, task.column + c, std::min(kPiece, task.columns - c), weight};
        if (product_.epilogue == matmul::Epilogue::GateGradient) {
          differentiate(piece, sums[row] + c);
        } else {
          finish(piece, sums[row] + c, second);
        }
      }
    }
  }

 private:
  static constexpr int kPiece = 512;
  static constexpr auto kEachLane = std::make_index_sequence<kLanes>{};

  struct Piece {
    int expert, position, column, count;
    Real weight;
  };

  T* row_of(const matmul::Matrix& matrix, const Piece& piece) const {
    return reinterpret_cast<T*>(job_.groups.row(matrix, piece.position));
  }

  void add_bias_and_save(const Piece& piece, Real* sums, int64_t column) const {
    if (product_.bias) {
      const T* bias = reinterpret_cast<const T*>(product_.bias.address(piece.expert)) + column;
      for (int c = 0; c < piece.count; c += kLanes)
        store(sums + c, load<Reals>(sums + c) + load_reals(bias + c, piece.count - c));
    }
    if (product_.before_gate) store_row(row_of(product_.before_gate, piece) + column, sums, piece.count, 1);
  }

  void finish(const Piece& piece, Real* sums, int second) {
    T* out = row_of(product_.out, piece);
    add_bias_and_save(piece, sums, piece.column);
    if (interleaved_) {
      for (int c = 0; c < piece.count; c += 2 * kLanes)
        split(load<Reals>(sums + c), load<Reals>(sums + c + kLanes), c / 2);
      machine_->value(gates_, ups_, gates_, piece.count / 2);
      return store_row(out + piece.column / 2, gates_, piece.count / 2, piece.weight);
    }
    if (half_ > 0) add_bias_and_save(piece, sums + second, half_ + piece.column);
    if (machine_) machine_->value(sums, half_ > 0 ? sums + second : nullptr, sums, piece.count);
    store_row(out + piece.column, sums, piece.count, piece.weight);
  }

  TILEWRIGHT_INLINE void split(Reals first, Reals second, int at) {
    store(gates_ + at, every_other<0>(first, second));
    store(ups_ + at, every_other<1>(first, second));
  }

  void load_before_gate(const Piece& piece) {
    const T* from = row_of(product_.before_gate, piece) + (interleaved_ ? 2 : 1) * piece.column;
    for (int c = 0; c < piece.count; c += kLanes) {
      const int rest = piece.count - c;
      if (interleaved_) {
        split(load_reals(from + 2 * c, 2 * rest), load_reals(from + 2 * c + kLanes, 2 * rest - kLanes), c);
      } else {
        store(gates_ + c, load_reals(from + c, rest));
        if (half_ > 0) store(ups_ + c, load_reals(from + half_ + c, rest));
      }
    }
  }

  void differentiate(const Piece& piece, const Real* sums) {
    load_before_gate(piece);
    const auto [value, by_gate, by_up] = machine_->slopes(gates_, half_ > 0 ? ups_ : nullptr, piece.count);
    if (product_.gated) store_row(row_of(product_.gated, piece) + piece.column, value, piece.count, piece.weight);
    if (job_.partial_dots != nullptr) write_dots(piece, sums, value);
    if (!product_.out) return;
    T* to = row_of(product_.out, piece) + (interleaved_ ? 2 : 1) * piece.column;
    for (int c = 0; c < piece.count; c += kLanes) {
      const int rest = piece.count - c;
      const Reals upstream = load<Reals>(sums + c) * piece.weight;
      const Reals of_gate = upstream * load<Reals>(by_gate + c);
      const Reals of_up = half_ > 0 ? upstream * load<Reals>(by_up + c) : Reals{};
      if (interleaved_) {
        store_reals(to + 2 * c, by_turns<0>(of_gate, of_up, kEachLane), 2 * rest);
        if (2 * rest > kLanes)
          store_reals(to + 2 * c + kLanes, by_turns<1>(of_gate, of_up, kEachLane), 2 * rest - kLanes);
      } else {
        store_reals(to + c, of_gate, rest);
        if (half_ > 0) store_reals(to + half_ + c, of_up, rest);
      }
    }
  }

  void write_dots(const Piece& piece, const Real* a, const Real* b) const {
    double* to = job_.partial_dots + piece.position * ceil_div(product_.weights.columns(), kColumnUnit) +
                 piece.column / kColumnUnit;
    for (int first = 0; first < piece.count; first += kColumnUnit) {
      const int end = std::min(first + kColumnUnit, piece.count);
      Reals sum{};
      for (int c = first; c < end; c += kLanes)
        sum = multiply_add(load_reals(a + c, end - c), load_reals(b + c, end - c), sum);
      *to++ = sum_lanes(sum);
    }
  }

  alignas(64) Real gates_[kPiece] = {};
  alignas(64) Real ups_[kPiece] = {};
  const ProductJob& job_;
  const matmul::Product& product_;
  int64_t half_;  ///< The width of each of the gate's inputs, if it has two.
  bool interleaved_;
  std::optional<GateMachine> machine_;
};
