// Sorts keys into hidden, visible and undecided for a block of rows, by the mask's bounds alone.
//
// It works at two levels, so that its cost follows the visible work: the block against spans of 1024 keys, and then,
// in the undecided spans, each panel against chunks of 16.
#pragma once

#include <cstdint>

#include "cpu/attention/pair_function.h"
#include "cpu/attention/term_bounds.h"

namespace tilewright::cpu {

inline constexpr int kChunkKeys = 16;
inline constexpr int kSpanChunks = 64;
inline constexpr int kSpanKeys = kChunkKeys * kSpanChunks;

/// One bit per chunk of a span, or per span of 64.
struct Verdicts {
  uint64_t may_be_visible = 0;
  uint64_t all_visible = 0;
};

class Classifier {
 public:
  Classifier(const AttentionPlan& plan, const PreparedFunction& prepared, PairFunction& mask, int block_rows,
             Arena& arena);

  /// After the mask's own `begin_block`. Spans count from key 0 of the sequence.
  void begin_block(const RowBlock& block, int64_t first_span, int64_t end_span);
  /// The first span from this one on that may hold a visible pair, or the end.
  [[nodiscard]] int64_t next_span(int64_t span) const;
  /// Fills one entry per panel.
  void judge_span(int64_t span, Verdicts* panels);

 private:
  void summarise_keys(const RowBlock& block, int64_t first_span, int64_t end_span);
  /// Of one group of rows against up to 64 groups of keys.
  Verdicts judge(const TermBounds& rows, int row_group, const TermBounds& keys, int64_t first, int count);
  [[nodiscard]] int keys_in(int64_t span) const;

  PairFunction& mask_;
  Machine bounds_;
  bool keys_depend_on_head_;
  TermBounds panels_;
  TermBounds block_;
  TermBounds chunks_;
  TermBounds spans_;
  Verdicts* span_verdicts_;
  int panel_count_ = 0;

  // What `chunks_` and `spans_` describe. A worker's next block usually has the same keys.
  const Sequence* sequence_ = nullptr;
  int64_t head_ = 0;
  int64_t first_span_ = 0;
  int64_t end_span_ = 0;
};

}  // namespace tilewright::cpu
