// One wave's share of a product's depth. Each lane copies its own codes into a ring in shared memory, so nobody waits
// for anybody. A ring of registers would not do: the compiler makes a wait for one load a wait for all. For the same
// reason activations and scales, which do go to registers, are fetched just one step ahead.
#pragma once

#include "matmul/schedule.h"
#include "streaming/scales.h"

namespace tw {

/// In one step, each of a row's four lanes takes one chunk.
template <class C>
class CodeStream {
  using Pairs = ChunkPairs<C>;
  static constexpr int kRuns = C::kColumns / 8, kTokenRuns = C::kRows / 8;
  using Scales = ChunkScales<C, kRuns>;

  struct Fetched {
    typename Pairs::Activations activations[kTokenRuns];
    typename Scales::Fetched scales;
  };

  struct Operands {
    uint32_t tokens[kTokenRuns][Pairs::kPairs];
    typename Decoder<C>::Factor factors[kRuns][Scales::kSpans];
  };

 public:
  static constexpr int kRingBytes = C::kStages * kRuns * kWaveSize * sizeof(Chunk);
  /// Floats between the rows that `put` writes.
  static constexpr int kStride = C::kColumns + kStagingPadding;
  static_assert(C::kRows * kStride * sizeof(float) <= kRingBytes);

  /// `column_of(run)` is this lane's column of the weights. Rows that do not exist repeat the last.
  template <class ColumnOf>
  TW_DEVICE CodeStream(const ProductArguments& a, const RowTile& tile, const Slot* slots, float* ring,
                       ColumnOf column_of)
      : scales_(a.format, tile.expert, column_of), chunks_(a.weights.depth / Pairs::kDepth), ring_(ring) {
    const char* matrix = a.weights.data + tile.expert * a.weights.expert_step;
    // The shuffle keeps the compiler from working these out again in every step.
    TW_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const char* own = matrix + column_of(run / kRowLanes * kRowLanes + row_part()) * a.weights.step;
      codes_[run] = shuffle(reinterpret_cast<const Chunk*>(own), lane_holding(tile_row(0), run % kRowLanes));
    }
    TW_UNROLL
    for (int run = 0; run < kTokenRuns; ++run) {
      const int row = minimum(tile_row(run), tile.rows - 1);
      rows_[run] = reinterpret_cast<const typename Pairs::Activations*>(row_of(a.input, tile.first + row, slots[row]));
    }
  }

  TW_DEVICE void add_steps(int first, int stride) {
    const int steps = ceil_div(chunks_, kRowLanes);
    Fetched next;
    fetch(next, minimum(first, steps - 1));
    TW_UNROLL
    for (int stage = 0; stage < C::kStages - 1; ++stage) start(stage, first + stage * stride, steps);
    TW_NO_UNROLL
    for (int step = first, stage = 0, spent = C::kStages - 1; step < steps; step += stride) {
      const Operands operands = prepare(next, step);
      if (step + stride < steps) fetch(next, step + stride);
      start(spent, step + (C::kStages - 1) * stride, steps);
      wait_copies<C::kStages - 1>();
      add(stage, operands);
      spent = stage;
      stage = stage + 1 < C::kStages ? stage + 1 : 0;
    }
  }

  /// Writes the sums over the ring, as [token][column].
  TW_DEVICE void put() const {
    sync_wave();
    TW_UNROLL
    for (int n = 0; n < kRuns * kTokenRuns * 2; ++n) {
      const int run = n / 2 % kRuns, tokens = n / 2 / kRuns;
      ring_[(8 * tokens + 2 * row_part() + n % 2) * kStride + 8 * run + tile_row(0)] = sums_[run / 2][tokens][n % 4];
    }
  }

 private:
  static TW_DEVICE int chunk_in(int step) { return step * kRowLanes + row_part(); }

  /// Lanes past the depth read its last chunk again, and `prepare` gives them activations of zero.
  TW_DEVICE uint32_t chunk_to_read(int step) const {
    return C::kRagged ? minimum(chunk_in(step), chunks_ - 1) : chunk_in(step);
  }

  TW_DEVICE Chunk* place(int stage, int run) const {
    return reinterpret_cast<Chunk*>(ring_) + (stage * kRuns + run) * kWaveSize + lane_index();
  }

  TW_DEVICE void start(int stage, int step, int steps) const {
    if (step < steps) {
      TW_UNROLL
      for (int run = 0; run < kRuns; ++run) copy_async(place(stage, run), codes_[run] + chunk_to_read(step), true);
    }
    commit_copies();
  }

  TW_DEVICE void fetch(Fetched& to, int step) const {
    scales_.fetch(to.scales, chunk_to_read(step));
    TW_UNROLL
    for (int run = 0; run < kTokenRuns; ++run) to.activations[run] = rows_[run][chunk_to_read(step)];
  }

  TW_DEVICE Operands prepare(const Fetched& from, int step) const {
    const bool exists = !C::kRagged || chunk_in(step) < chunks_;
    Operands result;
    TW_UNROLL
    for (int n = 0; n < kRuns * Scales::kSpans; ++n)
      result.factors[n % kRuns][n / kRuns] = Scales::factor(from.scales, n % kRuns, n / kRuns);
    TW_UNROLL
    for (int n = 0; n < kTokenRuns * Pairs::kPairs; ++n) {
      const int run = n % kTokenRuns, pair = n / kTokenRuns;
      result.tokens[run][pair] = exists ? Pairs::of_activations(from.activations[run], pair) : 0;
    }
    return result;
  }

  TW_DEVICE void add(int stage, const Operands& operands) {
    Chunk codes[kRuns];
    TW_UNROLL
    for (int run = 0; run < kRuns; ++run) codes[run] = *place(stage, run);
    TW_UNROLL
    for (int pair = 0; pair < Pairs::kPairs; pair += 2) {
      const int span = pair * Scales::kSpans / Pairs::kPairs;
      TW_UNROLL
      for (int tile = 0; tile < kRuns / 2; ++tile) {
        uint32_t weights[4];
        TW_UNROLL
        for (int n = 0; n < 4; ++n) {
          const int run = 2 * tile + n % 2;
          weights[n] = Pairs::of_weights(codes[run], pair + n / 2, operands.factors[run][span]);
        }
        TW_UNROLL
        for (int n = 0; n < kTokenRuns; ++n) {
          if constexpr (kSame<typename C::Element, BFloat16>) {
            native::mma_bf16(sums_[tile][n], weights, operands.tokens[n] + pair);
          } else {
            native::mma_f16(sums_[tile][n], weights, operands.tokens[n] + pair);
          }
        }
      }
    }
  }

  Scales scales_;
  int chunks_;
  float* ring_;
  const Chunk* codes_[kRuns];
  const typename Pairs::Activations* rows_[kTokenRuns];
  float sums_[kRuns / 2][kTokenRuns][4] = {};
};

}  // namespace tw
