// Rotary, for rows of T and tables of Angle.
#pragma once

namespace rows {

template <class T, class Angle>
class RotaryKernel {
  using Job = RotaryJob;
  using Cursor = PieceCursor<Job::kOperands>;

  struct Tables {
    const Angle *cos, *sin, *second_cos, *second_sin;
  };

  struct Turned {
    Block first;
    Block second;
  };

 public:
  RotaryKernel(const Job& job, Arena& arena)
      : job_(job),
        full_(job.has_full_tables()),
        interleaved_(job.is_interleaved()),
        out_first_(job.layout.operands[Job::kOutFirst], kPiece, arena),
        out_second_(job.layout.operands[Job::kOutSecond], kPiece, arena),
        first_(job.layout.operands[Job::kFirst], kPiece, arena),
        second_(job.layout.operands[Job::kSecond], kPiece, arena),
        cos_(job.layout.operands[Job::kCos], kPiece, arena),
        sin_(job.layout.operands[Job::kSin], kPiece, arena),
        second_cos_(job.layout.operands[Job::kSecondCos], kPiece, arena),
        second_sin_(job.layout.operands[Job::kSecondSin], kPiece, arena) {}

  void run(Range pieces) const {
    Cursor piece(job_.layout, pieces.begin);
    for (int64_t n = pieces.begin; n < pieces.end; ++n, piece.next()) {
      Tables tables{read(cos_, piece, Job::kCos), read(sin_, piece, Job::kSin)};
      if (full_) {
        tables.second_cos = read(second_cos_, piece, Job::kSecondCos);
        tables.second_sin = read(second_sin_, piece, Job::kSecondSin);
      }
      interleaved_ ? turn_neighbours(piece, tables) : turn_halves(piece, tables);
      if (job_.rest > 0 && piece.first == 0) copy_rest(piece.row[Job::kOutRest], piece.row[Job::kRest]);
    }
  }

 private:
  template <class Stored>
  TILEWRIGHT_INLINE static const Stored* read(const Stage<Stored>& stage, const Cursor& piece, Job::Operand operand) {
    return stage.read(piece.row[operand], piece.first, piece.count());
  }

  template <bool Split, class Count>
  TILEWRIGHT_INLINE static Block angles(const Angle* table, Count count) {
    if constexpr (std::is_same_v<Count, Ends>) return load_block(table, count);
    if constexpr (!Split && std::is_same_v<Count, Whole> && kSplit<Angle>) {
      return {load_reals(table), load_reals(table + kLanes)};
    }
    const Block block = reorder<kSplit<Angle>, Split>(load_block(table, count));
    return kSplit<T> && !kSplit<Angle> ? tamed(block) : block;
  }

  template <bool Split, class Count>
  TILEWRIGHT_INLINE static Turned turn(Block first, Block second, Tables tables, int64_t at, Count count,
                                       bool inverse) {
    const Block cos = angles<Split>(tables.cos + at, count);
    const Block sin = angles<Split>(tables.sin + at, count);
    const bool full = tables.second_cos != nullptr;
    const Block second_cos = full ? angles<Split>(tables.second_cos + at, count) : cos;
    const Block from_first = first * (full ? angles<Split>(tables.second_sin + at, count) : sin);
    const Block from_second = second * sin;
    const auto minus = [](Block x) __attribute__((always_inline)) { return Block{-x.first, -x.second}; };
    if (inverse) return {fused(first, cos, from_second), fused(second, second_cos, minus(from_first))};
    return {fused(first, cos, minus(from_second)), fused(second, second_cos, from_first)};
  }

  /// Rows are short, so an uneven end is a whole block that overlaps the one before. It is read first, since the
  /// rotation may be in place.
  template <bool TakesEnds, class Compute, class Store>
  TILEWRIGHT_INLINE static void sweep(int pairs, const Compute& compute, const Store& store) {
    if constexpr (TakesEnds) {
      const Ends ends{pairs - kLanes};
      if (pairs >= kLanes && pairs < kBlock) return store(0, compute(0, ends), ends);
    }
    if (pairs < kBlock) return store(0, compute(0, pairs), pairs);
    const int last = pairs - kBlock;
    const Turned end = compute(last, Whole{});
    for (int at = 0; at < last; at += kBlock) store(at, compute(at, Whole{}), Whole{});
    store(last, end, Whole{});
  }

  TILEWRIGHT_INLINE void turn_halves(const Cursor& piece, Tables tables) const {
    const T* first = read(first_, piece, Job::kFirst);
    const T* second = read(second_, piece, Job::kSecond);
    T* out_first = out_first_.target(piece.row[Job::kOutFirst], piece.first);
    T* out_second = out_second_.target(piece.row[Job::kOutSecond], piece.first);
    const bool inverse = job_.inverse;
    sweep<true>(
        piece.count(),
        TILEWRIGHT_BLOCK_BODY(at, count) {
          return turn<kSplit<T>>(load_block(first + at, count), load_block(second + at, count), tables, at, count,
                                 inverse);
        },
        [&](int64_t at, Turned x, auto count) __attribute__((always_inline)) {
          store_block(out_first + at, x.first, count);
          store_block(out_second + at, x.second, count);
        });
    out_first_.commit(piece.row[Job::kOutFirst], piece.first, piece.count());
    out_second_.commit(piece.row[Job::kOutSecond], piece.first, piece.count());
  }

  /// A block of pairs is two blocks of elements.
  TILEWRIGHT_INLINE static std::pair<Whole, Whole> halves_of(Whole /*pairs*/) { return {}; }
  TILEWRIGHT_INLINE static std::pair<int, int> halves_of(int pairs) {
    return {std::min(2 * pairs, kBlock), std::max(2 * pairs - kBlock, 0)};
  }

  TILEWRIGHT_INLINE void turn_neighbours(const Cursor& piece, Tables tables) const {
    const T* input = reinterpret_cast<const T*>(piece.row[Job::kFirst]) + 2 * piece.first;
    T* out = reinterpret_cast<T*>(piece.row[Job::kOutFirst]) + 2 * piece.first;
    const bool inverse = job_.inverse;
    sweep<false>(
        piece.count(),
        TILEWRIGHT_BLOCK_BODY(at, count) {
          const Block low = reorder<kSplit<T>, true>(load_block(input + 2 * at, halves_of(count).first));
          const Block high = reorder<kSplit<T>, true>(load_block(input + 2 * at + kBlock, halves_of(count).second));
          return turn<false>({low.first, high.first}, {low.second, high.second}, tables, at, count, inverse);
        },
        [&](int64_t at, Turned x, auto count) __attribute__((always_inline)) {
          store_block(out + 2 * at, reorder<true, kSplit<T>>({x.first.first, x.second.first}), halves_of(count).first);
          store_block(out + 2 * at + kBlock, reorder<true, kSplit<T>>({x.first.second, x.second.second}),
                      halves_of(count).second);
        });
  }

  void copy_rest(char* to, const char* from) const {
    const RowLayout::Operand& out = job_.layout.operands[Job::kOutRest];
    const RowLayout::Operand& input = job_.layout.operands[Job::kRest];
    if (out.is_dense() && input.is_dense()) {
      std::memcpy(to, from, job_.rest * sizeof(T));
    } else {
      copy_strided<T>(to, out.element_step, from, input.element_step, job_.rest);
    }
  }

  const Job& job_;
  bool full_;
  bool interleaved_;
  Stage<T> out_first_, out_second_, first_, second_;
  Stage<Angle> cos_, sin_, second_cos_, second_sin_;
};

inline void rotary(const RotaryJob& job, Range pieces) {
  Arena arena;
  visit_rows(job.layout, [&]<class T>(T) {
    if (job.layout.operands[RotaryJob::kCos].dtype == DType::Float32)
      return RotaryKernel<T, float>(job, arena).run(pieces);
    RotaryKernel<T, T>(job, arena).run(pieces);
  });
}

}  // namespace rows
