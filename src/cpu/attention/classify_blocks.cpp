// Finds the state of each block from the mask's bounds, and evaluates pairs only while a block is still open.
#include <algorithm>
#include <bit>

#include "core/parallel.h"
#include "core/scalar.h"
#include "cpu/attention/blocks.h"
#include "cpu/attention/classifier.h"

namespace tilewright::cpu {
namespace {

/// The kinds of pair that a block is known to hold. Once it has both, it is partial.
enum Seen : uint8_t { kVisible = 1, kHidden = 2, kBoth = 3 };

/// With the bounds only, a block that they leave open counts as partial.
enum class Effort : uint8_t { BoundsOnly, Exact };

/// Calls `visit(begin, end)` for each run of set bits.
template <class Visitor>
void for_each_run(uint64_t bits, const Visitor& visit) {
  while (bits != 0) {
    const int begin = std::countr_zero(bits);
    const int end = begin + std::countr_one(bits >> begin);
    visit(begin, end);
    bits = end == 64 ? 0 : bits >> end << end;
  }
}

/// One worker's classification of whole rows of blocks.
class RowClassifier {
 public:
  RowClassifier(const AttentionPlan& plan, const BlockGrid& grid, Effort effort)
      : grid_(grid),
        effort_(effort),
        lanes_(plan.kernels.interpreter.lanes),
        most_rows_(static_cast<int>(std::min<int64_t>(grid.block_queries, Machine::kCapacity))),
        mask_(plan, *plan.mask, arena_),
        classifier_(plan, *plan.mask, mask_, most_rows_, arena_),
        panels_(arena_.allocate<Verdicts>(ceil_div(most_rows_, lanes_))),
        row_mask_(arena_.allocate<int32_t>(kSpanKeys)),
        key_seen_(arena_.allocate<int32_t>(kSpanKeys)),
        seen_(ceil_div(grid.key_length, grid.block_keys)),
        states_(seen_.size()) {}

  std::span<const BlockState> classify(const Sequence& sequence, int64_t head, int64_t block_row) {
    std::fill(seen_.begin(), seen_.end(), 0);
    const int64_t end = std::min(grid_.query_length, (block_row + 1) * grid_.block_queries);
    for (int64_t row = block_row * grid_.block_queries; row < end; row += most_rows_) {
      survey({&sequence, head, head, 1, row, static_cast<int>(std::min<int64_t>(most_rows_, end - row)), false});
    }
    std::transform(seen_.begin(), seen_.end(), states_.begin(), [](uint8_t seen) {
      return seen == kBoth ? BlockState::Partial : (seen == kVisible ? BlockState::Full : BlockState::Hidden);
    });
    return states_;
  }

 private:
  void survey(const RowBlock& rows) {
    const int64_t spans = ceil_div(grid_.key_length, kSpanKeys);
    mask_.begin_block(rows);
    classifier_.begin_block(rows, 0, spans);
    for (int64_t span = 0; span < spans; ++span) {
      const int64_t next = classifier_.next_span(span);
      note(span * kSpanKeys, next * kSpanKeys, kHidden);
      span = next;
      if (span < spans) survey_span(rows.rows, span);
    }
  }

  void survey_span(int rows, int64_t span) {
    const int64_t first_key = span * kSpanKeys;
    const auto key_at = [&](int chunk) { return std::min(grid_.key_length, first_key + chunk * kChunkKeys); };
    const uint64_t existing = ~uint64_t{0} >> (64 - ceil_div(key_at(kSpanChunks) - first_key, kChunkKeys));
    const auto panels = static_cast<int>(ceil_div(rows, lanes_));
    classifier_.judge_span(span, panels_);
    uint64_t visible = 0;
    uint64_t hidden = 0;
    for (int panel = 0; panel < panels; ++panel) {
      visible |= panels_[panel].all_visible;
      hidden |= ~panels_[panel].may_be_visible;
    }
    for_each_run(visible & existing, [&](int begin, int end) { note(key_at(begin), key_at(end), kVisible); });
    for_each_run(hidden & existing, [&](int begin, int end) { note(key_at(begin), key_at(end), kHidden); });

    for (int panel = 0; panel < panels; ++panel) {
      uint64_t open = 0;
      for (uint64_t rest = panels_[panel].may_be_visible & ~panels_[panel].all_visible & existing; rest != 0;
           rest &= rest - 1) {
        const int chunk = std::countr_zero(rest);
        if (!settled(key_at(chunk), key_at(chunk + 1))) open |= uint64_t{1} << chunk;
      }
      for_each_run(open, [&](int begin, int end) {
        if (effort_ == Effort::BoundsOnly) return note(key_at(begin), key_at(end), kBoth);
        evaluate(panel * lanes_, std::min(rows, (panel + 1) * lanes_), key_at(begin), key_at(end));
      });
    }
  }

  void evaluate(int first_row, int end_row, int64_t first_key, int64_t end_key) {
    const auto count = static_cast<int>(end_key - first_key);
    const int32_t* visible = row_mask_;
    int32_t* seen = key_seen_;
    mask_.begin_keys(first_key, count);
    std::fill_n(seen, count, 0);
    for (int row = first_row; row < end_row; ++row) {
      mask_.run_row(row, nullptr, row_mask_);
      mask_.check_row(row, [](int, int) { return true; });
      for (int key = 0; key < count; ++key) seen[key] |= visible[key] != 0 ? kVisible : kHidden;
    }
    for (int64_t column = first_key / grid_.block_keys, key = 0; key < count; ++column) {
      const int64_t end = std::min<int64_t>(count, (column + 1) * grid_.block_keys - first_key);
      int32_t found = 0;
      for (; key < end; ++key) found |= seen[key];
      seen_[column] |= static_cast<uint8_t>(found);
    }
  }

  /// What the blocks that hold any of these keys have shown.
  std::span<uint8_t> blocks_of(int64_t first_key, int64_t end_key) {
    end_key = std::min(end_key, grid_.key_length);
    if (first_key >= end_key) return {};
    return {seen_.data() + first_key / grid_.block_keys, seen_.data() + ceil_div(end_key, grid_.block_keys)};
  }

  void note(int64_t first_key, int64_t end_key, Seen kind) {
    for (uint8_t& seen : blocks_of(first_key, end_key)) seen |= kind;
  }

  bool settled(int64_t first_key, int64_t end_key) {
    return std::ranges::all_of(blocks_of(first_key, end_key), [](uint8_t seen) { return seen == kBoth; });
  }

  Arena arena_;
  const BlockGrid& grid_;
  Effort effort_;
  int lanes_;
  int most_rows_;
  PairFunction mask_;
  Classifier classifier_;
  Verdicts* panels_;
  int32_t* row_mask_;
  int32_t* key_seen_;
  std::vector<uint8_t> seen_;
  std::vector<BlockState> states_;
};

/// Calls `visit(b, h, row, states)` for each row of blocks, from several threads.
template <class Visitor>
void for_each_row(const Function& mask, const BlockGrid& grid, int64_t batch, int64_t heads, Effort effort,
                  const Context& context, const Visitor& visit) {
  const TensorView query(nullptr, DType::Float32, {batch, heads, grid.query_length, 0});
  const TensorView keys(nullptr, DType::Float32, {1, heads, grid.key_length, 0});
  const AttentionInputs inputs{.query = query, .key = keys, .value = keys, .mask = mask};
  const AttentionPlan plan(inputs, context);
  const int64_t rows = ceil_div(grid.query_length, grid.block_queries);
  TaskQueue tasks(batch * heads * rows);
  tasks.drain(context, plan.threads, [&] {
    RowClassifier classifier(plan, grid, effort);
    while (const auto task = tasks.next()) {
      const int64_t b = *task / rows / heads;
      const int64_t h = *task / rows % heads;
      visit(b, h, *task % rows, classifier.classify(plan.sequences[b], h, *task % rows));
    }
  });
}

BlockState* row_of(const TensorView& states, int64_t b, int64_t h, int64_t row) {
  const auto& sizes = states.sizes;
  return static_cast<BlockState*>(states.data) + ((b % sizes[0] * sizes[1] + h % sizes[1]) * sizes[2] + row) * sizes[3];
}

}  // namespace

void classify_blocks(const Function& mask, const BlockGrid& grid, const TensorView& states, const Context& context) {
  // Batch items and heads that the mask cannot tell apart are classified once.
  const expr::Program& program = mask.definition->program();
  const int64_t batch = program.reads(expr::Input::Batch) ? states.sizes[0] : 1;
  const int64_t heads = program.reads(expr::Input::Head) ? states.sizes[1] : 1;
  for_each_row(mask, grid, batch, heads, Effort::Exact, context,
               [&](int64_t b, int64_t h, int64_t row, std::span<const BlockState> found) {
                 std::ranges::copy(found, row_of(states, b, h, row));
               });
  for (int64_t b = 0; b < states.sizes[0]; ++b) {
    for (int64_t h = b < batch ? heads : 0; h < states.sizes[1]; ++h) {
      std::copy_n(row_of(states, b % batch, h % heads, 0), states.sizes[2] * states.sizes[3], row_of(states, b, h, 0));
    }
  }
}

bool bounds_imply_blocks(const Function& mask, const BlockGrid& grid, int64_t batch, int64_t heads,
                         const TensorView& states, const Context& context) {
  const expr::Program& program = mask.definition->program();
  if (!program.reads(expr::Input::Batch)) batch = std::min(batch, states.sizes[0]);
  if (!program.reads(expr::Input::Head)) heads = std::min(heads, states.sizes[1]);
  std::atomic<bool> implied = true;
  for_each_row(mask, grid, batch, heads, Effort::BoundsOnly, context,
               [&](int64_t b, int64_t h, int64_t row, std::span<const BlockState> found) {
                 const auto agrees = [](BlockState known, BlockState listed) {
                   return listed == known || listed == BlockState::Partial;
                 };
                 if (!std::equal(found.begin(), found.end(), row_of(states, b, h, row), agrees)) implied = false;
               });
  return implied;
}

}  // namespace tilewright::cpu
