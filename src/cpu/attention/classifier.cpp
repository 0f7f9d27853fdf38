#include "cpu/attention/classifier.h"

#include <algorithm>
#include <bit>

#include "core/scalar.h"
#include "expr/tile_bounds.h"

namespace tilewright::cpu {

Classifier::Classifier(const AttentionPlan& plan, const PreparedFunction& prepared, PairFunction& mask, int block_rows,
                       Arena& arena)
    : mask_(mask),
      bounds_(plan.kernels.interpreter, prepared.code->tile_bounds, prepared.function->parameters, true, arena),
      keys_depend_on_head_(prepared.code->columns.program.reads(expr::Input::Head)),
      panels_(mask.rows(), ceil_div(block_rows, bounds_.lanes()), arena),
      block_(mask.rows(), 1, arena),
      chunks_(mask.columns(), ceil_div(plan.longest_keys, kChunkKeys), arena),
      spans_(mask.columns(), ceil_div(plan.longest_keys, kSpanKeys), arena),
      span_verdicts_(arena.allocate<Verdicts>(ceil_div(plan.longest_keys, int64_t{64} * kSpanKeys))) {}

int Classifier::keys_in(int64_t span) const {
  return static_cast<int>(std::min<int64_t>(kSpanKeys, sequence_->key_length - span * kSpanKeys));
}

void Classifier::summarise_keys(const RowBlock& block, int64_t first_span, int64_t end_span) {
  sequence_ = block.sequence;
  head_ = block.first_head;
  first_span_ = first_span;
  end_span_ = end_span;
  for (int64_t span = first_span; span < end_span; ++span) {
    const int64_t first_chunk = (span - first_span) * kSpanChunks;
    const auto chunks = static_cast<int>(ceil_div(keys_in(span), kChunkKeys));
    mask_.begin_keys(span * kSpanKeys, keys_in(span));
    chunks_.summarise(first_chunk, keys_in(span), kChunkKeys);
    chunks_.pad(first_chunk + chunks);
    spans_.merge(span - first_span, chunks_, first_chunk, chunks);
  }
  spans_.pad(end_span - first_span);
}

void Classifier::begin_block(const RowBlock& block, int64_t first_span, int64_t end_span) {
  if (block.sequence != sequence_ || (keys_depend_on_head_ && block.first_head != head_) || first_span != first_span_ ||
      end_span != end_span_) {
    summarise_keys(block, first_span, end_span);
  }
  panel_count_ = static_cast<int>(ceil_div(block.rows, bounds_.lanes()));
  panels_.summarise(0, block.rows, bounds_.lanes());
  block_.merge(0, panels_, 0, panel_count_);
  const int64_t spans = end_span - first_span;
  for (int64_t n = 0; n < spans; n += 64) {
    span_verdicts_[n / 64] = judge(block_, 0, spans_, n, static_cast<int>(std::min<int64_t>(64, spans - n)));
  }
}

int64_t Classifier::next_span(int64_t span) const {
  for (int64_t n = span - first_span_; n < end_span_ - first_span_; n = (n / 64 + 1) * 64) {
    const uint64_t rest = span_verdicts_[n / 64].may_be_visible >> n % 64;
    if (rest != 0) return first_span_ + n + std::countr_zero(rest);
  }
  return end_span_;
}

void Classifier::judge_span(int64_t span, Verdicts* panels) {
  const int64_t n = span - first_span_;
  if ((span_verdicts_[n / 64].all_visible >> n % 64 & 1) != 0) {
    std::fill_n(panels, panel_count_, Verdicts{~uint64_t{0}, ~uint64_t{0}});
    return;
  }
  const auto chunks = static_cast<int>(ceil_div(keys_in(span), kChunkKeys));
  for (int panel = 0; panel < panel_count_; ++panel)
    panels[panel] = judge(panels_, panel, chunks_, n * kSpanChunks, chunks);
}

Verdicts Classifier::judge(const TermBounds& rows, int row_group, const TermBounds& keys, int64_t first, int count) {
  for (int slot = 0; slot < bounds_.row_terms(); ++slot) bounds_.row_term(slot) = {rows.at(slot, row_group)};
  for (int slot = 0; slot < bounds_.column_terms(); ++slot) {
    bounds_.column_term(slot) = {keys.at(slot, first), Source::Layout::Grid};
  }
  bounds_.run(static_cast<int>(ceil_div(count, bounds_.lanes())));
  const auto bits_of = [&](expr::TileVerdict verdict) {
    const int32_t* masks = bounds_.output<int32_t>(verdict);
    uint64_t bits = 0;
    for (int n = count - 1; n >= 0; --n) bits = 2 * bits - masks[n];
    return bits;
  };
  return {bits_of(expr::kMayBeVisible), bits_of(expr::kAllVisible)};
}

}  // namespace tilewright::cpu
