// The backward kernel: five products per tile, from probabilities recomputed with the saved log-sum-exp.
#pragma once

class Backward {
 public:
  Backward(BackwardJob& job, Arena& arena)
      : job_(job),
        plan_(job.plan()),
        capacity_(panels_in(job.block_rows()) * kPanelLanes),
        query_reader_(plan_.in.query, capacity_, arena),
        out_reader_(job.saved().out, capacity_, arena),
        upstream_reader_(job.gradients().out, capacity_, arena),
        key_reader_(plan_.in.key, kTileKeys, arena),
        value_reader_(plan_.in.value, kTileKeys, arena),
        query_writer_(job.gradients().query, capacity_, arena),
        key_writer_(job.gradients().key, kTileKeys, arena),
        value_writer_(job.gradients().value, kTileKeys, arena),
        visibility_(plan_, capacity_, kTileKeys, arena),
        dropout_(plan_, capacity_, arena),
        queries_(arena, capacity_, words_in(plan_.head_size)),
        upstream_(arena, capacity_, words_in(plan_.value_size)),
        some_outputs_(arena, kPanelLanes, words_in(plan_.value_size)),
        query_sums_(arena, capacity_, plan_.head_size),
        keys_(kTileKeys, plan_.head_size, arena),
        keys_by_element_(kPack == 1 ? keys_ : PackedTile(kTileKeys, plan_.head_size, arena)),
        values_(kTileKeys, plan_.value_size, arena),
        key_gradient_(capacity_, plan_.head_size, arena),
        value_gradient_(capacity_, plan_.value_size, arena),
        scores_(arena.allocate<Real>(int64_t{kTileKeys} * kPanelLanes)),
        weight_gradients_(arena.allocate<Real>(int64_t{kTileKeys} * kPanelLanes)),
        score_gradients_(arena.allocate<Word>(int64_t{kTileKeys} / kPack * kPanelLanes)),
        lse_(arena.allocate<Real>(capacity_)),
        residuals_(arena.allocate<Real>(capacity_)),
        delta_(arena.allocate<Real>(capacity_)) {
    if (const auto& score = job.score()) score_.emplace(plan_, *score, arena);
    if (auto& captures = job.captures()) captures_.emplace(plan_, *captures, arena);
  }

  void run(int64_t index) {
    const RowBlock& block = job_.block(index);
    const BackwardJob::KeySums sums = job_.key_sums(index, own_sums_);
    begin_block(block);
    while (const std::optional<Tile> tile = visibility_.next_tile()) {
      job_.advance(index, tile->first);
      run_tile(block, *tile);
      add_key_gradients(index, *tile, sums);
      if (captures_) captures_->apply_if_due(index);
    }
    const bool last = job_.finish(index);
    const auto scale = static_cast<Real>(plan_.scale);
    Real* const factors = lse_;
    std::fill_n(factors, capacity_, scale);
    unpack_panels(query_sums_, factors, query_writer_.rows(block));
    if (captures_) {
      job_.wait_until([&, &log = *captures_] { return log.apply_if_due(index); });
      captures_->finish_block();
    }
    if (!last) return;
    for (int64_t first = 0; first < sums.length; first += kTileKeys) {
      const auto count = static_cast<int>(std::min<int64_t>(kTileKeys, sums.length - first));
      key_gradient_.write(sums.keys, first, scale, key_writer_.keys(block, {}, first, count));
      value_gradient_.write(sums.values, first, 1, value_writer_.keys(block, {}, first, count));
    }
    job_.release_sums(index);
  }

 private:
  static constexpr int kTileKeys = kBackwardTileKeys;
  static constexpr int kMaxPanels = kBackwardBlockRows / kPanelLanes;

  void begin_block(const RowBlock& block) {
    const Rows queries = query_reader_.rows(block);
    const Rows upstream = upstream_reader_.rows(block);
    pack_panels(queries, queries_);
    pack_panels(upstream, upstream_);
    key_gradient_.begin_block(queries);
    value_gradient_.begin_block(upstream);
    query_sums_.clear(block.rows);
    for (PackedTile* tile : {&keys_, &keys_by_element_, &values_}) tile->begin_sequence(plan_, *block.sequence);
    dropout_.begin_block(block);
    if (score_) score_->begin_block(block);
    if (captures_) captures_->function().begin_block(block);
    read_lse(block);
    std::fill_n(delta_, capacity_, 0);
    if (captures_ && size_of(upstream.dtype) == 2) {
      measure_deltas(block);
    } else {
      multiply_deltas(out_reader_.rows(block));
    }
    finish_deltas(block);
    visibility_.begin_block(block, 0, block.sequence->key_length);
  }

  static Real& entry(const TensorView& tensor, const RowBlock& block, int64_t h, int64_t i) {
    return static_cast<Real*>(tensor.data)[block.offset(tensor, h, i)];
  }

  void read_lse(const RowBlock& block) {
    // An infinite log-sum-exp gives no weight to spare lanes, and to rows that saw no key.
    std::fill_n(lse_, capacity_, kInfinity);
    std::fill_n(residuals_, capacity_, 0);
    const AttentionOutputs& saved = job_.saved();
    block.for_each_row([&](int row, int64_t h, int64_t i) {
      if (entry(saved.lse, block, h, i) == -kInfinity) return;
      lse_[row] = entry(saved.lse, block, h, i);
      if (saved.lse_residual) residuals_[row] = entry(saved.lse_residual, block, h, i);
    });
  }

  /// Where one key has all the weight, its value is the output. Summed alike, the two products then cancel exactly.
  void multiply_deltas(const Rows& out) {
    for (int row = 0; row < out.count; row += kLanes) {
      const int count = std::min(kLanes, out.count - row);
      pack_panels({out.pointers + row, count, out.width, out.dtype, out.offset}, some_outputs_);
      store(delta_ + row, values_.multiply_lanes(some_outputs_[0], upstream_.at(row, 0)));
    }
  }

  /// The rounding of a 16-bit output biases all of a row's score gradients alike, and a capture's gradient adds those
  /// up. This sweep finds the deltas without the output: while they are zero, the score gradients sum to them.
  void measure_deltas(const RowBlock& block) {
    Real measured[kBackwardBlockRows] = {};
    visibility_.begin_block(block, 0, block.sequence->key_length);
    while (const std::optional<Tile> tile = visibility_.next_tile()) run_tile(block, *tile, measured);
    std::copy_n(measured, block.rows, delta_);
  }

  void finish_deltas(const RowBlock& block) {
    const AttentionGradients& gradients = job_.gradients();
    block.for_each_row([&](int row, int64_t h, int64_t i) {
      if (gradients.lse) delta_[row] -= entry(gradients.lse, block, h, i);
      if (lse_[row] == kInfinity) delta_[row] = 0;
      entry(gradients.delta, block, h, i) = delta_[row];
    });
  }

  void pack_tile(const RowBlock& block, const Tile& tile) {
    const int64_t first = tile.first + tile.keys.begin;
    const Rows keys = key_reader_.keys(block, {}, first, tile.keys.size());
    keys_.pack_by_key(keys, tile);
    if (kPack > 1) keys_by_element_.pack_by_element(keys, tile);
    values_.pack_by_key(value_reader_.keys(block, {}, first, tile.keys.size()), tile);
    if (score_) score_->begin_keys(tile.first, tile.keys.end);
    if (captures_) captures_->function().begin_keys(tile.first, tile.keys.end);
  }

  /// With `measured`, it only adds each row's score gradients to that.
  void run_tile(const RowBlock& block, const Tile& tile, Real* measured = nullptr) {
    bool packed = false;
    for (int index = 0; index < panels_in(block.rows); ++index) {
      const Cover cover = visibility_.cover(index);
      const KeyRange keys = seen_[index] = cover.keys;
      if (keys.empty()) continue;
      if (!std::exchange(packed, true)) pack_tile(block, tile);
      const Panel panel(block, index);
      keys_.multiply_into(scores_, keys, queries_[index], panel.vectors);
      values_.multiply_into(weight_gradients_, keys, upstream_[index], panel.vectors);
      if (keys.size() % kPack != 0) std::fill_n(at_key(weight_gradients_, keys.end), kPanelLanes, 0);
      const int strip = score_ ? score_->strip() : kTileKeys;
      for (int key = keys.begin; key < keys.end; key += strip) {
        const KeyRange part{key, std::min(key + strip, keys.end)};
        run_strip(panel, tile, cover, part);
        if (captures_ && measured == nullptr) record_captures(panel, part);
      }
      if (measured != nullptr) {
        for (int key = keys.begin; key < keys.end; ++key) {
          for (int lane = 0; lane < panel.vectors * kLanes; lane += kLanes) {
            Real* sums = measured + panel.first_row + lane;
            store(sums, load<Reals>(sums) + load<Reals>(at_key(weight_gradients_, key) + lane));
          }
        }
        continue;
      }
      if constexpr (kPack == 1) {
        keys_.accumulate_into(query_sums_[index], keys, key_gradient_.weights(0, panel.first_row),
                              key_gradient_.weight_stride(), panel.vectors);
      } else {
        keys_by_element_.accumulate_into(query_sums_[index], keys, score_gradients_, kPanelLanes, panel.vectors);
      }
    }
  }

  void run_strip(const Panel& panel, const Tile& tile, const Cover& cover, KeyRange keys) {
    Real* const products = at_key(scores_, keys.begin);
    Real* scores = products;
    const Real* slopes = nullptr;
    if (score_) {
      score_->run_panel(panel.index, keys.begin, keys.size(), products, nullptr, nullptr);
      scores = score_->pairs().output<Real>(0);
      slopes = score_->pairs().output<Real>(1);
    }
    hide_pairs(scores, keys, cover, visibility_.mask());
    if (score_ || dropout_) {
      differentiate_softmax<true>(panel, tile, keys, scores, slopes);
    } else {
      differentiate_softmax<false>(panel, tile, keys, scores, slopes);
    }
  }

  void record_captures(const Panel& panel, KeyRange keys) {
    captures_->function().run_panel(panel.index, keys.begin, keys.size(), at_key(scores_, keys.begin),
                                    at_key(weight_gradients_, keys.begin), nullptr);
    captures_->record(keys.size(), panel.rows);
  }

  /// Gives the products their weights: the probabilities, and the gradient of the scaled products.
  /// With slopes, it also leaves the gradient of the changed scores in `weight_gradients_`.
  template <bool Extras>
  void differentiate_softmax(const Panel& panel, const Tile& tile, KeyRange keys, const Real* scores,
                             const Real* slopes) {
    const auto unit = splat<Reals>(static_cast<Real>(plan_.score_unit()));
    const auto to_base2 = splat<Reals>(std::numbers::log2e_v<Real>);
    const auto gain = splat<Reals>(static_cast<Real>(plan_.dropout_gain()));
    const bool drops = Extras && dropout_;
    const ptrdiff_t stride = key_gradient_.weight_stride();
    for (int lane = 0; lane < panel.vectors * kLanes; lane += kLanes) {
      const int row = panel.first_row + lane;
      const Reals shift = -load<Reals>(lse_ + row);
      const auto residual = load<Reals>(residuals_ + row);
      const auto delta = load<Reals>(delta_ + row);
      Real* const weight_gradients = at_key(weight_gradients_, keys.begin) + lane;
      Word* const to_values = value_gradient_.weights(keys.begin, row);
      Word* const to_keys = key_gradient_.weights(keys.begin, row);
      Word* const to_queries = at_key(score_gradients_, keys.begin / kPack) + lane;
      for (int key = 0; key < keys.size(); key += kPack) {
        Reals weights[kPack];
        Reals gradients[kPack];
        TILEWRIGHT_UNROLL
        for (int p = 0; p < kPack; ++p) {
          // Rounding of huge scores could make the exponent positive.
          const Reals exponent =
              minimum(Reals{}, multiply_add(load<Reals>(at_key(scores, key + p) + lane), unit, shift) - residual);
          const Reals weight = weights[p] = softmax_weight<!Extras>(exponent, to_base2);
          auto upstream = load<Reals>(at_key(weight_gradients, key + p));
          if (drops) {
            const Reals kept = select(dropout_.keeps(row, tile.first + keys.begin + key + p), gain, Reals{});
            weights[p] *= kept;
            upstream *= kept;
          }
          gradients[p] = weight * (upstream - delta);
          if (Extras && slopes != nullptr) {
            store(at_key(weight_gradients, key + p), gradients[p]);
            gradients[p] = weight == 0 ? Reals{} : gradients[p] * load<Reals>(at_key(slopes, key + p) + lane);
          }
        }
        store_words_along(to_values + key * stride, stride, weights);
        store_words_along(to_keys + key * stride, stride, gradients);
        if (kPack > 1) store(at_key(to_queries, key / kPack), words_across(gradients));
      }
    }
  }

  void add_key_gradients(int64_t index, const Tile& tile, const BackwardJob::KeySums& sums) {
    const int rows = job_.block(index).rows;
    KeyRun runs[kTileKeys / kChunkKeys];
    const std::span found(runs, find_runs(seen_, panels_in(rows), tile.keys, runs));
    if (found.empty()) return;
    const bool due = job_.may_add(index, tile.first);
    const std::pair<const KeyGradient&, Real*> targets[] = {
        {value_gradient_, value_gradient_.tile_of(sums.values, tile.first)},
        {key_gradient_, key_gradient_.tile_of(sums.keys, tile.first)}};
    for (const auto& [gradient, target] : targets) {
      for (const KeyRun& run : found) {
        for (int panel = run.first_panel; panel < run.end_panel; ++panel) {
          gradient.clear_weights(run.keys.within({0, seen_[panel].begin}), panel);
          gradient.clear_weights(run.keys.within({seen_[panel].end, kTileKeys}), panel);
        }
        const int end_row = std::min(rows, run.end_panel * kPanelLanes);
        gradient.multiply_rows(run.keys, run.first_panel * kPanelLanes, end_row, due ? target : nullptr);
      }
    }
    if (!due) {
      job_.wait_until([&] { return job_.may_add(index, tile.first); });
      for (const auto& [gradient, target] : targets) {
        for (const KeyRun& run : found) gradient.add_pending(run.keys, target);
      }
    }
    job_.advance(index, tile.first + kTileKeys);
  }

  BackwardJob& job_;
  const AttentionPlan& plan_;
  int capacity_;
  RowReader query_reader_;
  RowReader out_reader_;
  RowReader upstream_reader_;
  RowReader key_reader_;
  RowReader value_reader_;
  RowReader query_writer_;
  RowReader key_writer_;
  RowReader value_writer_;
  Visibility visibility_;
  std::optional<PairFunction> score_;
  std::optional<CaptureLog> captures_;
  DropoutPattern dropout_;
  Panels<Word> queries_;
  Panels<Word> upstream_;
  Panels<Word> some_outputs_;
  Panels<Real> query_sums_;
  PackedTile keys_;
  PackedTile keys_by_element_;
  PackedTile values_;
  KeyGradient key_gradient_;
  KeyGradient value_gradient_;
  Real* scores_;
  Real* weight_gradients_;
  Word* score_gradients_;
  Real* lse_;
  Real* residuals_;
  Real* delta_;
  KeyRange seen_[kMaxPanels];
  Buffer own_sums_;
};
