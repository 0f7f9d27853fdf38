// Rows of a tensor in shared memory, and the tile products on them.
#pragma once

#include "attention/pairs.h"
#include "dialect/convert.h"

namespace tw {

struct RowSource {
  const char* address;  ///< Never read unless the row exists.
  bool exists;
};

/// Locates `count` evenly spaced rows. Each address follows from the one before, or the compiler would keep them all.
struct SpacedRows {
  const char* first;
  int64_t step;
  int count;
  const char* latest = nullptr;
  int latest_row = 0;

  TW_DEVICE RowSource operator()(int own, int later) {
    latest = later == 0 ? first + own * step : latest + (later - latest_row) * step;
    latest_row = later;
    return {latest, later < count - own};
  }
};

/// Width is a multiple of 16. What lies past a tensor's own width, and any row that does not exist, is zero.
/// Threads, a whole block or one wave, load it together.
template <class C, int Rows, int Width, int Threads = C::kThreads, class T = typename C::Element>
struct SharedRows {
  using Operand = Either<kSame<T, typename C::Element>, typename C::Operand, T>;
  static constexpr int kChunk = sizeof(Chunk) / sizeof(T);
  static constexpr int kStride = Width + kChunk;
  static constexpr int kBytes = Rows * kStride * sizeof(T);

  T* data;

  /// Takes its memory from the front of `shared`.
  TW_DEVICE explicit SharedRows(char*& shared) : data(reinterpret_cast<T*>(shared)) { shared += kBytes; }

  [[nodiscard]] TW_DEVICE T* at(int row, int column) const { return data + row * kStride + column; }

  /// Starts to load columns from `first` on. `locate(own, later)` gives the RowSource of row `own + later`.
  /// With Aligned, whole chunks of Stored are consecutive and aligned.
  template <class Stored, bool Aligned, class Locate>
  TW_DEVICE void load(const RowTensor& tensor, int first, Locate locate) const {
    constexpr int kRun = Aligned ? sizeof(Chunk) / sizeof(Stored) : 1;
    // Up to 16 threads share a row, so that each looks up few rows and its columns stay the same.
    constexpr int kRuns = Width / kRun;
    constexpr int kAcross = kRuns >= 16 && Threads > kWaveSize ? 16 : (kRuns > 4 ? 8 : 4);
    constexpr int kDown = Threads / kAcross;
    const auto thread = static_cast<uint32_t>(Threads == C::kThreads ? thread_index() : lane_index());
    const int own = thread / kAcross;
    const auto load_row = [&](int row, RowSource from) {
      const auto load_run = [&](int run) {
        const int column = first + run * kRun;
        const bool exists = from.exists && column < tensor.width;
        const int64_t offset = !C::kKeyRuns ? column * (Aligned ? int64_t{sizeof(Stored)} : tensor.element_step)
                                            : column / tensor.run_length * tensor.run_step +
                                                  column % tensor.run_length * tensor.element_step;
        copy_run<Stored, kRun>(at(row, run * kRun), from.address + offset, exists);
      };
      if constexpr (Aligned) {
        TW_UNROLL
        for (int run = 0; run < kRuns; run += kAcross) {
          if (kRuns % kAcross == 0 || run + thread % kAcross < kRuns) load_run(run + thread % kAcross);
        }
      } else {
        for (int run = thread % kAcross; run < kRuns; run += kAcross) load_run(run);
      }
    };
    if constexpr (Aligned) {
      // The compiler would not move a page's lookup past the copies before it.
      RowSource from[ceil_div(Rows, kDown)];
      TW_UNROLL
      for (int later = 0; C::kPageSize > 0 && later < Rows; later += kDown) from[later / kDown] = locate(own, later);
      TW_UNROLL
      for (int later = 0; later < Rows; later += kDown) {
        if (Rows % kDown == 0 || own + later < Rows)
          load_row(own + later, C::kPageSize > 0 ? from[later / kDown] : locate(own, later));
      }
    } else {
      TW_NO_UNROLL
      for (int row = own; row < Rows; row += kDown) load_row(row, locate(row, 0));
    }
  }

  /// One wave fills this matrix from a narrower one.
  template <class Stored>
  TW_DEVICE void widen(const SharedRows<C, Rows, Width, kWaveSize, Stored>& from) const {
    constexpr int kRuns = Width / kChunk;
    TW_UNROLL
    for (int first = 0; first < Rows * kRuns; first += kWaveSize) {
      const int row = (first + lane_index()) / kRuns;
      const int column = (first + lane_index()) % kRuns * kChunk;
      if (Rows * kRuns % kWaveSize != 0 && row >= Rows) break;
      const auto stored = *reinterpret_cast<const Words<kChunk / 4>*>(from.at(row, column));
      *reinterpret_cast<Chunk*>(at(row, column)) = widen_words<T, Stored>(stored);
    }
  }

  /// products[m][n] = rows `first_row` + 16 m of this matrix times rows 16 n of `other`.
  template <int M, int N, class Other>
  TW_DEVICE void multiply(Tile (&products)[M][N], int first_row, const Other& other) const {
    TW_UNROLL
    for (int m = 0; m < M; ++m) clear(products[m]);
    add_products(products, first_row, other);
  }

  template <int M, int N, class Other>
  TW_DEVICE void add_products(Tile (&products)[M][N], int first_row, const Other& other) const {
    const auto step = [&](int depth) {
      Left<Operand> left[M];
      TW_UNROLL
      for (int m = 0; m < M; ++m)
        left[m] = load_left<Operand>(at(first_row, 0), kStride, m * kTileSize * kStride + depth);
      TW_UNROLL
      for (int n = 0; n < N; ++n) {
        const auto right = load_right<Operand>(other.data, kStride, n * kTileSize * kStride + depth);
        TW_UNROLL
        for (int m = 0; m < M; ++m) multiply_add(products[m][n], left[m], right);
      }
    };
    // fp32 products are long enough without unrolling. Unrolled, a block's own rows may stay in registers for good,
    // and RDNA 3 holds each element twice.
    if constexpr (sizeof(T) == 2 && Width <= (sizeof(Left<Operand>) > sizeof(Chunk) ? 128 : 256)) {
      TW_UNROLL
      for (int depth = 0; depth < Width; depth += kTileSize) step(depth);
    } else {
      TW_NO_UNROLL
      for (int depth = 0; depth < Width; depth += kTileSize) step(depth);
    }
  }

  /// sums[m], from its tile `first_sum` on, += weights[m] times this matrix, from column `first` on.
  template <int M, int Columns>
  TW_DEVICE void accumulate(Tile (&sums)[M][Columns], const Tile (&weights)[M][Rows / kTileSize], int first,
                            int first_sum = 0) const {
    TW_UNROLL
    for (int k = 0; k < Rows / kTileSize; ++k) {
      Left<Operand> left[M];
      TW_UNROLL
      for (int m = 0; m < M; ++m) left[m] = to_left<Operand>(weights[m][k]);
      TW_UNROLL
      for (int n = 0; n < Width / kTileSize; ++n) {
        if (first_sum + n >= Columns) break;
        // The last slice may reach past the matrix; what it sums there is not stored.
        const int column = minimum(first + n * kTileSize, Width - kTileSize);
        const auto right = load_right_transposed<Operand>(data, kStride, k * kTileSize * kStride + column);
        TW_UNROLL
        for (int m = 0; m < M; ++m) multiply_add(sums[m][first_sum + n], left[m], right);
      }
    }
  }

 private:
  template <class Stored, int Count>
  static TW_DEVICE void copy_run(T* to, const char* from, bool exists) {
    if constexpr (kSame<Stored, T> && Count == kChunk) {
      copy_async(to, from, exists);
    } else if constexpr (Count > 1) {
      Chunk stored{};
      if (exists) stored = *reinterpret_cast<const Chunk*>(from);
      *reinterpret_cast<Words<4 * sizeof(T)>*>(to) = widen_words<T, Stored>(stored);
    } else {
      const Stored stored = exists ? *reinterpret_cast<const Stored*>(from) : Stored{};
      if constexpr (kSame<Stored, T>) {
        *to = stored;
      } else {
        *to = from_float<T>(to_float(stored));
      }
    }
  }
};

/// Loads a block's rows of a tensor that is laid out like the queries.
template <class C, int Rows, int Width>
TW_DEVICE void load_queries(const SharedRows<C, Rows, Width>& to, const RowTensor& tensor, const Sequence& sequence,
                            const RowBlock<C::kBlockHeads>& block, int first_column = 0) {
  const auto row_of = [&](int row) { return sequence.query_row(tensor, block.head(row), block.position(row)); };
  if constexpr (C::kBlockHeads == 1) {
    to.template load<typename C::Element, C::kAlignedQueries>(tensor, first_column,
                                                              SpacedRows{row_of(0), tensor.position_step, block.rows});
  } else {
    to.template load<typename C::Element, C::kAlignedQueries>(tensor, first_column, [&](int own, int later) {
      return RowSource{row_of(own + later), own + later < block.rows};
    });
  }
}

/// Loads keys or values from `first_key` on. Returns whether this thread met a bad page id.
template <bool Aligned, class C, int Rows, int Width, int Threads, class T>
TW_DEVICE bool load_keys(const SharedRows<C, Rows, Width, Threads, T>& to, const Arguments& a, const RowTensor& tensor,
                         const Sequence& sequence, int head, int first_key, int first_column = 0) {
  bool bad = false;
  const int count = sequence.key_length - first_key;
  // A real key is looked up for every row, which keeps the lookups free of branches, so that they overlap.
  const auto look_up = [&](int row) {
    constexpr uint32_t kPageSize = C::kPageSize > 0 ? C::kPageSize : 1;
    const auto slot = static_cast<uint32_t>(sequence.key_begin + first_key + minimum(row, count - 1));
    const int64_t page = entry(a.page_table, sequence.index, slot / kPageSize);
    const bool good = page >= 0 && page < a.key_batches;
    bad |= !good;
    return RowSource{row_at(tensor, good ? static_cast<int>(page) : 0, head, slot % kPageSize), good && row < count};
  };
  if constexpr (C::kPageSize > 0 && (C::kPageSize % Rows != 0 || C::kLateStarts)) {
    to.template load<typename C::Stored, Aligned>(tensor, first_column,
                                                  [&](int own, int later) { return look_up(own + later); });
  } else if constexpr (C::kPageSize > 0) {
    const RowSource first = look_up(0);
    to.template load<typename C::Stored, Aligned>(
        tensor, first_column, SpacedRows{first.address, tensor.position_step, first.exists ? count : 0});
  } else {
    const char* first = row_at(tensor, sequence.key_batch, head, sequence.key_begin + first_key);
    to.template load<typename C::Stored, Aligned>(tensor, first_column, SpacedRows{first, tensor.position_step, count});
  }
  return bad;
}

/// Completes this thread's loads but for the last `Pending` groups, and makes everyone's visible.
template <int Pending = 0>
TW_DEVICE void await_loads() {
  wait_copies<Pending>();
  sync_block();
}

}  // namespace tw
