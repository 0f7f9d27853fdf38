#include "cpu/attention/visibility.h"

#include <bit>

#include "core/scalar.h"

namespace tilewright::cpu {
namespace {

/// Up to this many keys, evaluating the mask costs less than bounding it.
constexpr int64_t kFewKeys = 2 * kChunkKeys;

/// All bits from the lowest set one to the highest.
uint64_t hull_of(uint64_t bits) {
  return bits == 0 ? 0 : (~uint64_t{0} >> std::countl_zero(bits)) & (~uint64_t{0} << std::countr_zero(bits));
}

constexpr auto kEveryPair = [](int, int) { return true; };

}  // namespace

Visibility::Visibility(const AttentionPlan& plan, int block_rows, int tile_keys, Arena& arena)
    : lanes_(plan.kernels.interpreter.lanes),
      tile_keys_(tile_keys),
      panels_(arena.allocate<Verdicts>(ceil_div(block_rows, lanes_))),
      mask_(plan.mask ? arena.allocate<int32_t>(int64_t{tile_keys} * lanes_) : nullptr) {
  if (!plan.mask) return;
  PairFunction& function = function_.emplace(plan, *plan.mask, arena);
  if (plan.longest_keys > kFewKeys) classifier_.emplace(plan, *plan.mask, function, block_rows, arena);
}

void Visibility::begin_block(const RowBlock& block, int64_t first_key, int64_t end_key) {
  panel_count_ = static_cast<int>(ceil_div(block.rows, lanes_));
  next_key_ = first_key;
  end_key_ = end_key;
  span_ = -1;
  if (first_key >= end_key) return;
  if (function_) function_->begin_block(block);
  classified_ = classifier_ && end_key - first_key > kFewKeys;
  if (classified_) {
    classifier_->begin_block(block, first_key / kSpanKeys, ceil_div(end_key, kSpanKeys));
  } else {
    span_may_be_visible_ = ~uint64_t{0};
    std::fill_n(panels_, panel_count_, Verdicts{span_may_be_visible_, function_ ? 0 : span_may_be_visible_});
  }
}

std::optional<Tile> Visibility::next_tile() {
  while (next_key_ < end_key_) {
    if (classified_ && next_key_ / kSpanKeys != span_) {
      span_ = classifier_->next_span(next_key_ / kSpanKeys);
      next_key_ = std::max(next_key_, span_ * kSpanKeys);
      if (next_key_ >= end_key_) break;
      classifier_->judge_span(span_, panels_);
      span_may_be_visible_ = 0;
      for (int panel = 0; panel < panel_count_; ++panel) span_may_be_visible_ |= panels_[panel].may_be_visible;
    }
    tile_.first = next_key_;
    tile_size_ = static_cast<int>(std::min<int64_t>(tile_keys_, end_key_ - next_key_));
    const uint64_t possible = tile_bits(span_may_be_visible_);
    tile_.keys = keys_of(possible);
    tile_.gaps = hull_of(possible) & ~possible;
    next_key_ += tile_keys_;
    columns_ready_ = false;
    if (!tile_.keys.empty()) return tile_;
  }
  return std::nullopt;
}

std::optional<Tile> Visibility::next_run() {
  if (later_chunks_ == 0) {
    if (!next_tile()) return std::nullopt;
    later_chunks_ = tile_bits(span_may_be_visible_);
  }
  // Adding the lowest set bit carries through the first run of ones.
  const uint64_t rest = later_chunks_ & (later_chunks_ + (later_chunks_ & -later_chunks_));
  tile_ = {tile_.first, keys_of(later_chunks_ & ~rest), 0};
  later_chunks_ = rest;
  columns_ready_ = false;
  return tile_;
}

uint64_t Visibility::tile_bits(uint64_t span_bits) const {
  return span_bits >> tile_.first % kSpanKeys / kChunkKeys & ~uint64_t{0} >> (64 - ceil_div(tile_size_, kChunkKeys));
}

KeyRange Visibility::keys_of(uint64_t chunk_bits) const {
  if (chunk_bits == 0) return {};
  return {std::countr_zero(chunk_bits) * kChunkKeys,
          std::min(tile_size_, (64 - std::countl_zero(chunk_bits)) * kChunkKeys)};
}

void Visibility::evaluate_columns() {
  if (!std::exchange(columns_ready_, true)) function_->begin_keys(tile_.first, tile_.keys.end);
}

Cover Visibility::cover(int panel) {
  const uint64_t possible = tile_bits(panels_[panel].may_be_visible);
  if (possible == 0) return {};
  KeyRange keys = keys_of(possible);
  const KeyRange masked = keys_of(hull_of(possible) & ~tile_bits(panels_[panel].all_visible));
  if (masked.empty()) return {keys, {}};

  evaluate_columns();
  for (int key = masked.begin; key < masked.end; key += function_->strip()) {
    const int count = std::min(function_->strip(), masked.end - key);
    function_->run_panel(panel, key, count, nullptr, nullptr, mask_ + ptrdiff_t{key} * lanes_);
    function_->check_panel(panel, key, count, kEveryPair);
  }
  const auto hidden = [&](int key) {
    if (!masked.contains(key)) return false;
    int32_t seen = 0;
    for (int lane = 0; lane < lanes_; ++lane) seen |= mask_[key * lanes_ + lane];
    return seen == 0;
  };
  while (!keys.empty() && hidden(keys.end - 1)) --keys.end;
  while (!keys.empty() && hidden(keys.begin) && hidden(keys.begin + 1)) keys.begin += 2;
  return {keys, masked.within(keys)};
}

bool Visibility::mask_row(int row) {
  if (keys_of(tile_bits(~panels_[row / lanes_].all_visible)).within(tile_.keys).empty()) return false;
  evaluate_columns();
  function_->run_row(row, nullptr, mask_);
  function_->check_row(row, kEveryPair);
  return true;
}

}  // namespace tilewright::cpu
