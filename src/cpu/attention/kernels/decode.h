// The forward kernel for few rows, which memory limits. It reads each key once for all the rows that share it, and goes
// through a tile in small batches, all key heads of one batch before the next, while it prefetches that next one.
#pragma once

class Decode {
 public:
  Decode(ForwardJob& job, Arena& arena)
      : job_(job),
        plan_(job.plan()),
        capacity_(std::min(job.block_rows(), kDecodeBlockRows)),
        query_reader_(plan_.in.query, capacity_, arena),
        key_reader_(plan_.in.key, kBatchKeys, arena),
        value_reader_(plan_.in.value, kBatchKeys, arena),
        visibility_(plan_, capacity_, kTileKeys, arena),
        queries_(allocate<Word>(arena, plan_.head_size)),
        outputs_(allocate<Real>(arena, plan_.value_size)),
        scores_(allocate<Real>(arena, kTileKeys + kLanes)) {
    if (plan_.score) score_.emplace(plan_, *plan_.score, arena);
  }

  void run(const ForwardTask& task) {
    const RowBlock& block = *task.block;
    begin_block(block);
    visibility_.begin_block(block, task.first_key, task.end_key);
    while (const std::optional<Tile> tile = visibility_.next_run()) run_tile(task, *tile);

    Real factors[kDecodeBlockRows];
    char* destinations[kDecodeBlockRows];
    const Rows all = job_.conclude(task, maxima_, sums_, factors, destinations);
    for (int row = 0; row < block.rows; ++row) {
      restore_order(plan_.in.value.dtype, outputs_[slots_[row]], all.width);
      unpack_rows(outputs_[slots_[row]], 0, factors[row], {destinations + row, 1, all.width, all.dtype});
    }
  }

 private:
  static constexpr int kTileKeys = kDecodeTileKeys;
  static constexpr int kBatchKeys = 32;

  /// Where the batch after the current one is.
  struct Batch {
    const RowReader& reader;
    int64_t first;
    int64_t end;
  };

  template <class T>
  Strided<T> allocate(Arena& arena, int width) const {
    const int stride = padded_stride(static_cast<int>(round_up(width, kStepElements)));
    return {arena.allocate<T>(int64_t{capacity_} * stride), stride};
  }

  /// In the order in which keys are loaded. FP8 keys keep theirs.
  template <class T>
  TILEWRIGHT_INLINE void pack_step(const T* from, Word* to) const {
    Words words[kStepWords];
    if (plan_.in.query.dtype == plan_.in.key.dtype) {
      load_unordered_words(from, words);
    } else {
      for (int n = 0; n < kStepWords; ++n) words[n] = load_words(from + n * kLanes);
    }
    for (int n = 0; n < kStepWords; ++n) store(to + n * kLanes, words[n]);
  }

  void begin_block(const RowBlock& block) {
    key_heads_ = static_cast<int>(block.heads / plan_.block_heads);
    head_rows_ = block.rows / key_heads_;
    const auto group = static_cast<int>(plan_.block_heads);
    for (int row = 0, position = 0; row < block.rows; ++position) {
      for (int head = 0; head < key_heads_; ++head) {
        for (int n = 0; n < group; ++n) slots_[row++] = head * head_rows_ + position * group + n;
      }
    }
    const Rows queries = query_reader_.rows(block);
    visit_result(queries.dtype, [&]<class T>(T) {
      for (int row = 0; row < block.rows; ++row) {
        for (int d = 0; d < queries.width; d += kStepElements) {
          const T* from = queries.row<T>(row) + d;
          const int rest = queries.width - d;
          pack_step(rest >= kStepElements ? from : Padded<T, kStepElements>(from, rest).values,
                    queries_[slots_[row]] + d / kPack);
        }
      }
    });
    std::fill_n(outputs_.data, block.rows * outputs_.stride, 0);
    std::fill_n(maxima_, block.rows, -kInfinity);
    std::fill_n(sums_, block.rows, 0);
    if (score_) score_->begin_block(block);
  }

  /// Calls `visit(T, rows as a constant, first slot, first key in the tile, batch, prefetcher)`.
  template <class Visitor>
  void for_each_batch(const RowBlock& block, const RowReader& reader, const Tile& tile, const Batch& afterwards,
                      const Visitor& visit) const {
    const TensorView& pages = plan_.in.page_table;
    for (int key = tile.keys.begin; key < tile.keys.end; key += kBatchKeys) {
      const int count = std::min(kBatchKeys, tile.keys.end - key);
      const Batch next = key + count < tile.keys.end
                             ? Batch{reader, tile.first + key + count, tile.first + tile.keys.end}
                             : afterwards;
      char* pointers[kBatchKeys];
      const auto next_count = static_cast<int>(std::clamp<int64_t>(next.end - next.first, 0, kBatchKeys));
      const Rows upcoming = next.reader.footprint(block, pages, next.first, next_count, pointers);
      reader.locate_keys(block, pages, tile.first + key, count);
      Prefetcher ahead(upcoming, key_heads_, next.reader.head_bytes());
      for (int head = 0; head < key_heads_; ++head) {
        const Rows batch = reader.located(count, head);
        visit_operand(batch.dtype, [&](auto type) {
          in_groups(head * head_rows_, (head + 1) * head_rows_,
                    [&](auto group, int slot) { visit(type, group, slot, key, batch, ahead); });
        });
      }
    }
  }

  void run_tile(const ForwardTask& task, const Tile& tile) {
    const RowBlock& block = *task.block;
    for_each_batch(block, key_reader_, tile, {value_reader_, tile.first + tile.keys.begin, tile.first + tile.keys.end},
                   [&]<class T>(T, auto group, int slot, int key, const Rows& keys, Prefetcher& ahead) {
                     multiply_keys<T, group>(queries_.from(slot), keys, scores_.from(slot, key), ahead);
                   });
    if (score_) score_->begin_keys(tile.first, tile.keys.end);
    for (int row = 0; row < block.rows; ++row) weigh(row, tile.keys);
    for_each_batch(block, value_reader_, tile, {key_reader_, tile.first + kTileKeys, task.end_key},
                   [&]<class T>(T, auto group, int slot, int key, const Rows& values, Prefetcher& ahead) {
                     add_values<T, group>(scores_.from(slot, key), values, outputs_.from(slot), ahead);
                   });
  }

  /// One step of the online softmax: turns a row's scores into weights, and shrinks what it has summed so far.
  void weigh(int row, KeyRange keys) {
    Real* const scores = scores_[slots_[row]];
    const int32_t* mask = visibility_.mask_row(row) ? visibility_.mask() : nullptr;
    if (score_) {
      score_->run_row(row, scores, scores);
      score_->check_row(row, [&](int, int key) { return keys.contains(key) && (mask == nullptr || mask[key] != 0); });
    }
    const auto hidden = splat<Reals>(-kInfinity);
    store(scores + keys.end, hidden);
    auto top = splat<Reals>(maxima_[row]);
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      auto x = load<Reals>(scores + key);
      if (mask != nullptr) store(scores + key, x = select(load<Masks>(mask + key), x, hidden));
      top = maximum(x, top);
    }
    top = splat<Reals>(max_lane(top));
    const Reals shift = shift_for(top);
    const auto to_base2 = splat<Reals>(static_cast<Real>(plan_.score_unit() * std::numbers::log2e));
    Reals sum{};
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      const Reals weight = softmax_weight(load<Reals>(scores + key) - shift, to_base2);
      store(scores + key, weight);
      sum += weight;
    }
    const Reals shrink = exponential2((maxima_[row] - shift) * to_base2);
    sums_[row] = sums_[row] * shrink[0] + sum_lanes(sum);
    maxima_[row] = top[0];
    Real* const output = outputs_[slots_[row]];
    for (int d = 0; d < round_up(plan_.value_size, kStepElements); d += kLanes)
      store(output + d, load<Reals>(output + d) * shrink);
  }

  ForwardJob& job_;
  const AttentionPlan& plan_;
  int capacity_;
  RowReader query_reader_;
  RowReader key_reader_;
  RowReader value_reader_;
  Visibility visibility_;
  std::optional<PairFunction> score_;
  int key_heads_ = 0;
  int head_rows_ = 0;
  /// Where each row is in the three matrices, which keep the rows of a key head together.
  int slots_[kDecodeBlockRows] = {};
  Strided<Word> queries_;
  Strided<Real> outputs_;
  Strided<Real> scores_;
  Real maxima_[kDecodeBlockRows] = {};
  Real sums_[kDecodeBlockRows] = {};
};
