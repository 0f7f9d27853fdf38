// The softmax's derivative, for a wave that holds 16 queries against a tile of keys, or 16 keys against queries.
#pragma once

#include "attention/capture_sums.h"
#include "attention/results.h"
#include "attention/work.h"

namespace tw {

/// What the backward pass knows of a row.
template <bool Fused>
struct RowStatistics {
  float shift;  ///< The negated log-sum-exp, in base 2.
  float delta;
};

template <>
struct alignas(16) RowStatistics<false> {
  float shift;  ///< The negated log-sum-exp.
  float delta;
  float residual;  ///< The rest of the shift, in base 2.
};

template <class C>
using RowGradient = RowStatistics<kFusedScale<C>>;

template <class C>
class PairGradient {
 public:
  /// Rows that do not exist, and those that saw no key, get no weight.
  static TW_DEVICE RowGradient<C> read_row(const Arguments& a, const Sequence& sequence, int head, int position,
                                           bool exists) {
    // The loads are free of branches, so that they overlap: `position` must be a real one even so.
    const auto read = [&](const RowTensor& tensor) {
      return *reinterpret_cast<const float*>(sequence.query_row(tensor, head, position));
    };
    const float stored_lse = read(a.lse);
    const float stored_delta = read(a.delta);
    const float lse = exists ? stored_lse : -infinity();
    const float delta = exists ? stored_delta : 0;
    const float shift = lse == -infinity() ? lse : -lse;
    if constexpr (kFusedScale<C>) {
      return {shift * kLog2E, delta};
    } else {
      return {shift, delta, exists && a.lse_residual.data != nullptr ? read(a.lse_residual) * -kLog2E : 0};
    }
  }

  /// Turns the product of query and key into the pair's weight, and that of the output's gradient and the value into
  /// the gradient of the scaled product. Returns the gradient of the changed score.
  static TW_DEVICE float apply(const Arguments& a, const Query<C>& query, const Key<C>& key, RowGradient<C> row,
                               bool partial, float& product, float& upstream) {
    const Pair<C> pair(a, query, key, product, partial);
    const float unit = C::Score::kPresent ? 1 : a.scale;
    float exponent = fma(pair.score, kFusedScale<C> ? unit * kLog2E : unit, row.shift);
    if constexpr (!kFusedScale<C>) exponent = fma(exponent, kLog2E, row.residual);
    // A score change may give anything on a row that does not exist.
    const float weight = C::Score::kPresent && row.shift == -infinity() ? 0 : fast_exp2(exponent);
    const float kept = !C::kDropout ? 1 : (query.keeps(a, key.column) ? a.dropout_gain : 0);
    const float gradient = weight * (upstream * kept - row.delta);
    product = weight * kept;
    upstream = C::Score::kPresent && weight == 0 ? 0 : gradient * pair.slope;
    return gradient;
  }
};

/// The state of 16 queries, in the kernel that sums the queries' gradient.
template <class C>
class QueryGradients {
 public:
  QueryGradients() = default;
  /// Of the blocks that see the same pairs, only one `adds_to_captures`.
  TW_DEVICE QueryGradients(const Arguments& a, const Sequence& sequence, const RowBlock<C::kBlockHeads>& block,
                           int first_row, bool adds_to_captures)
      : in_(sequence.inputs(a.scale)), adds_to_captures_(adds_to_captures) {
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) {
      const int row = first_row + tile_row(slot);
      in_.head = block.head(row);
      in_.row = block.position(row);
      queries_[slot] = Query<C>(a, in_);
      rows_[slot] = PairGradient<C>::read_row(a, sequence, in_.head, in_.row, row < block.rows);
    }
  }

  /// An output's error biases all of a row's score gradients alike, and a capture's gradient adds those up. That shows
  /// even in fp32, where tensor cores truncate. A first sweep then measures the deltas without the output: while they
  /// are zero, the score gradients sum to them.
  static constexpr bool kMeasures = C::Captures::kPresent;

  TW_DEVICE void begin_measuring() {
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) rows_[slot].delta = measured_[slot] = 0;
  }

  TW_DEVICE void end_measuring(const Arguments& a, const Sequence& sequence, const RowBlock<C::kBlockHeads>& block,
                               int first_row) {
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) {
      const int row = first_row + tile_row(slot);
      rows_[slot].delta = row_sum(measured_[slot]);
      if (a.grad_lse.data == nullptr || rows_[slot].shift == -infinity()) continue;
      rows_[slot].delta -=
          *reinterpret_cast<const float*>(sequence.query_row(a.grad_lse, block.head(row), block.position(row)));
    }
  }

  template <int Tiles>
  TW_DEVICE void apply(const Arguments& a, Tile (&products)[Tiles], Tile (&upstream)[Tiles], int first_key,
                       bool partial, bool measuring) {
    with_flag(partial, [&](auto flag) {
      const auto key_at = [&](int column) { return Key<C>(a, in_, first_key + column, flag.kValue); };
      for_each_position<Tiles>(flag.kValue, key_at, [&](int n, int column_slot, int, const Key<C>& key) {
        TW_UNROLL
        for (int slot = 0; slot < kLaneRows; ++slot) {
          const int e = tile_element(slot, column_slot);
          const float product = products[n].x[e];
          const float gradient = PairGradient<C>::apply(a, queries_[slot], key, rows_[slot], flag.kValue,
                                                        products[n].x[e], upstream[n].x[e]);
          if (kMeasures) measured_[slot] += gradient;
          captures_[slot].add(a, queries_[slot], key, product, adds_to_captures_ && !measuring ? gradient : 0);
        }
      });
    });
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) captures_[slot].flush(a);
  }

  TW_DEVICE void finish(const Arguments& a) const {
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) captures_[slot].finish(a);
  }

 private:
  Inputs in_;
  bool adds_to_captures_;
  Query<C> queries_[kLaneRows];
  RowGradient<C> rows_[kLaneRows];
  float measured_[kLaneRows];
  CaptureSums<C> captures_[kLaneRows];
};

/// The state of 16 keys against one sequence, in the kernel that sums the gradients of keys and values.
template <class C>
class KeyGradients {
 public:
  TW_DEVICE KeyGradients(const Arguments& a, const Sequence& sequence, int first_key) : in_(sequence.inputs(a.scale)) {
    if (!kKeysUseHead) find_keys(a, first_key);
  }

  /// Comes before each `apply`.
  TW_DEVICE void use_head(const Arguments& a, int head, int first_key) {
    in_.head = head;
    if (kKeysUseHead) find_keys(a, first_key);
  }

  /// `rows` describes the queries from `first_row` on, and is aligned to 16 bytes.
  template <int Tiles>
  TW_DEVICE void apply(const Arguments& a, Tile (&products)[Tiles], Tile (&upstream)[Tiles], const RowGradient<C>* rows,
                       int first_row, bool partial) const {
    with_flag(partial, [&](auto flag) {
      const auto query_at = [&](int column) {
        Inputs in = in_;
        in.row = minimum(first_row + column, in.query_length - 1);
        return Query<C>(a, in);
      };
      for_each_position<Tiles>(flag.kValue, query_at, [&](int n, int column_slot, int column, const Query<C>& query) {
        // Neighbouring columns share one load.
        const RowGradient<C> row =
            reinterpret_cast<const Run<RowGradient<C>, 2>*>(rows + column - column_slot % 2)->x[column_slot % 2];
        TW_UNROLL
        for (int slot = 0; slot < kLaneRows; ++slot) {
          Key<C> key = keys_[slot];
          key.exists |= !flag.kValue;
          const int e = tile_element(slot, column_slot);
          PairGradient<C>::apply(a, query, key, row, flag.kValue, products[n].x[e], upstream[n].x[e]);
        }
      });
    });
  }

 private:
  static constexpr bool kKeysUseHead = C::Mask::kColumnsUseHead || C::Score::kColumnsUseHead;

  TW_DEVICE void find_keys(const Arguments& a, int first_key) {
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) keys_[slot] = Key<C>(a, in_, first_key + tile_row(slot), true);
  }

  Inputs in_;
  Key<C> keys_[kLaneRows];
};

/// Stores a wave's 16 rows of a gradient, from `first_column` on. `place` is that of the block's first row.
template <class C, int Tiles>
TW_DEVICE void write_gradient(const RowTensor& gradient, const Place& place, const Tile (&sums)[Tiles], float factor,
                              int first_row, int first_column) {
  TW_UNROLL
  for (int slot = 0; slot < kLaneRows; ++slot) {
    const int row = first_row + tile_row(slot);
    if (row >= place.count) continue;
    store_row<typename C::Element, C::kAlignedResults>(row_at(gradient, place.batch, place.head, place.row + row),
                                                       gradient.width, first_column, sums, slot, factor);
  }
}

/// The same for the queries, whose block may mix heads.
template <class C, int Tiles>
TW_DEVICE void write_query_gradient(const Arguments& a, const Sequence& sequence, const RowBlock<C::kBlockHeads>& block,
                                    const Tile (&sums)[Tiles], int first_row, int first_column) {
  TW_UNROLL
  for (int slot = 0; slot < kLaneRows; ++slot) {
    const int row = first_row + tile_row(slot);
    if (row >= block.rows) continue;
    store_row<typename C::Element, C::kAlignedResults>(
        sequence.query_row(a.grad_query, block.head(row), block.position(row)), a.grad_query.width, first_column, sums,
        slot, sequence.bad ? not_a_number() : a.scale);
  }
}

}  // namespace tw
