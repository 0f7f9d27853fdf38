// The forward kernel for many rows. Each tile of keys is packed once and used by every panel of the block.
#pragma once

class Prefill {
 public:
  Prefill(ForwardJob& job, Arena& arena)
      : job_(job),
        plan_(job.plan()),
        capacity_(panels_in(job.block_rows()) * kPanelLanes),
        query_reader_(plan_.in.query, capacity_, arena),
        key_reader_(plan_.in.key, kTileKeys, arena),
        value_reader_(plan_.in.value, kTileKeys, arena),
        visibility_(plan_, capacity_, kTileKeys, arena),
        dropout_(plan_, capacity_, arena),
        queries_(arena, capacity_, words_in(plan_.head_size)),
        outputs_(arena, capacity_, plan_.value_size),
        keys_(kTileKeys, plan_.head_size, arena),
        values_(kTileKeys, plan_.value_size, arena),
        scores_(arena.allocate<Real>(int64_t{kTileKeys} * kPanelLanes)),
        maxima_(arena.allocate<Real>(capacity_)),
        sums_(arena.allocate<Real>(capacity_)),
        factors_(arena.allocate<Real>(capacity_)),
        destinations_(arena.allocate<char*>(capacity_)) {
    if (plan_.score) score_.emplace(plan_, *plan_.score, arena);
  }

  void run(const ForwardTask& task) {
    const RowBlock& block = *task.block;
    pack_panels(query_reader_.rows(block), queries_);
    outputs_.clear(block.rows);
    for (PackedTile* tile : {&keys_, &values_}) tile->begin_sequence(plan_, *block.sequence);
    std::fill_n(maxima_, capacity_, -kInfinity);
    std::fill_n(sums_, capacity_, 0);
    dropout_.begin_block(block);
    if (score_) score_->begin_block(block);
    visibility_.begin_block(block, task.first_key, task.end_key);
    while (const std::optional<Tile> tile = visibility_.next_tile()) run_tile(block, *tile);
    unpack_panels(outputs_, factors_, job_.conclude(task, maxima_, sums_, factors_, destinations_));
  }

 private:
  static constexpr int kTileKeys = kPrefillTileKeys;

  void run_tile(const RowBlock& block, const Tile& tile) {
    bool packed = false;
    for (int index = 0; index < panels_in(block.rows); ++index) {
      const Cover cover = visibility_.cover(index);
      if (cover.keys.empty()) continue;
      if (!std::exchange(packed, true)) pack_tile(block, tile);
      const Panel panel(block, index);
      keys_.multiply_into(scores_, cover.keys, queries_[index], panel.vectors);
      if (score_) change_scores(*score_, panel, cover);
      hide_pairs(at_key(scores_, cover.keys.begin), cover.keys, cover, visibility_.mask());
      with_vectors(panel.vectors, [&](auto vectors) {
        dropout_ || score_ ? weigh<vectors, true>(panel, tile, cover.keys)
                           : weigh<vectors, false>(panel, tile, cover.keys);
      });
      values_.accumulate_into(outputs_[index], cover.keys, weights(), kPanelLanes, panel.vectors, factors_);
    }
  }

  void pack_tile(const RowBlock& block, const Tile& tile) {
    const int64_t first = tile.first + tile.keys.begin;
    keys_.pack_by_key(key_reader_.keys(block, plan_.in.page_table, first, tile.keys.size()), tile);
    values_.pack_by_element(value_reader_.keys(block, plan_.in.page_table, first, tile.keys.size()), tile);
    if (score_) score_->begin_keys(tile.first, tile.keys.end);
  }

  void change_scores(PairFunction& score, const Panel& panel, const Cover& cover) {
    const auto visible = [&](int row, int key) {
      return !cover.masked.contains(key) || at_key(visibility_.mask(), key)[row - panel.first_row] != 0;
    };
    for (int key = cover.keys.begin; key < cover.keys.end; key += score.strip()) {
      const int count = std::min(score.strip(), cover.keys.end - key);
      score.run_panel(panel.index, key, count, at_key(scores_, key), nullptr, at_key(scores_, key));
      score.check_panel(panel.index, key, count, visible);
    }
  }

  /// The weights overwrite scores that are already read, which keeps the panel's data in the first-level cache.
  [[nodiscard]] Word* weights() const { return reinterpret_cast<Word*>(scores_); }

  /// One step of the online softmax. Leaves the factors by which earlier sums shrink in `factors_`.
  /// Extras are dropout and score changes, whose scores may be more exact than products of bf16 are.
  template <int Vectors, bool Extras>
  void weigh(const Panel& panel, const Tile& tile, KeyRange keys) {
    const auto to_base2 = splat<Reals>(static_cast<Real>(plan_.score_unit() * std::numbers::log2e));
    const bool drops = Extras && dropout_;
    Real* const scores = scores_;
    Word* const weights = this->weights();
    Reals top[Vectors];
    Reals shift[Vectors];
    Reals sum[Vectors] = {};
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Vectors; ++v) top[v] = load<Reals>(maxima_ + panel.first_row + v * kLanes);
    for (int key = keys.begin; key < keys.end; ++key) {
      TILEWRIGHT_UNROLL
      for (int v = 0; v < Vectors; ++v) top[v] = maximum(load<Reals>(at_key(scores, key) + v * kLanes), top[v]);
    }
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Vectors; ++v) shift[v] = shift_for(top[v]);

    for (int key = keys.begin; key < keys.end; key += kPack) {
      Words words[Vectors];
      TILEWRIGHT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Reals group[kPack];
        TILEWRIGHT_UNROLL
        for (int p = 0; p < kPack; ++p) {
          group[p] = softmax_weight<!Extras>(load<Reals>(at_key(scores, key + p) + v * kLanes) - shift[v], to_base2);
          sum[v] += group[p];
          if (drops) {
            group[p] = select(dropout_.keeps(panel.first_row + v * kLanes, tile.first + key + p), group[p], Reals{});
          }
        }
        words[v] = words_across(group);
      }
      TILEWRIGHT_UNROLL
      for (int v = 0; v < Vectors; ++v) store(at_key(weights, key / kPack) + v * kLanes, words[v]);
    }

    TILEWRIGHT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int row = panel.first_row + v * kLanes;
      const Reals shrink = exponential2((load<Reals>(maxima_ + row) - shift[v]) * to_base2);
      store(factors_ + v * kLanes, shrink);
      store(sums_ + row, multiply_add(load<Reals>(sums_ + row), shrink, sum[v]));
      store(maxima_ + row, top[v]);
    }
  }

  ForwardJob& job_;
  const AttentionPlan& plan_;
  int capacity_;
  RowReader query_reader_;
  RowReader key_reader_;
  RowReader value_reader_;
  Visibility visibility_;
  std::optional<PairFunction> score_;
  DropoutPattern dropout_;
  Panels<Word> queries_;
  Panels<Real> outputs_;
  PackedTile keys_;
  PackedTile values_;
  Real* scores_;
  Real* maxima_;
  Real* sums_;
  Real* factors_;
  char** destinations_;
};
