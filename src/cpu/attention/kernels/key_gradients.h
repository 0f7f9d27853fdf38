// The products that give a tile's key and value gradients from a whole block of rows.
#pragma once

/// sums[key] += the sum over rows of weight[key][row] times that row of an operand. The keys' gradient takes the
/// scores' gradient and the queries; the values' takes the probabilities and the output's gradient.
class KeyGradient {
 public:
  static constexpr int kTileKeys = kBackwardTileKeys;

  KeyGradient(int block_rows, int width, Arena& arena)
      : vectors_(vectors_in(width)),
        sum_stride_(BackwardJob::sum_stride(width)),
        weight_stride_(padded_stride(block_rows / kPack)),
        operand_stride_(padded_stride(width)),
        weights_(arena.allocate<Word>(kTileKeys * weight_stride_)),
        operand_(arena.allocate<Word>(block_rows / kPack * operand_stride_)),
        pending_(arena.allocate<Real>(kTileKeys * sum_stride_)) {}

  void begin_block(const Rows& operand) const { pack_across(operand, operand_, operand_stride_); }

  /// Words along the rows.
  [[nodiscard]] Word* weights(int key, int row) const { return weights_ + key * weight_stride_ + row / kPack; }
  [[nodiscard]] ptrdiff_t weight_stride() const { return weight_stride_; }

  void clear_weights(KeyRange keys, int panel) const {
    for (int key = keys.begin; key < keys.end; ++key)
      std::fill_n(weights(key, panel * kPanelLanes), kPanelLanes / kPack, 0);
  }

  /// The sums of the tile that starts at `first_key`.
  [[nodiscard]] Real* tile_of(char* sums, int64_t first_key) const {
    return reinterpret_cast<Real*>(sums) + first_key * sum_stride_;
  }

  /// Adds to `sums`, or if that is null keeps the product for `add_pending`. Both ways give the same bits.
  void multiply_rows(KeyRange keys, int first_row, int end_row, Real* sums) const {
    multiply<Order::RowMajor, Blocking::Short>(
        {weights(keys.begin, first_row), weight_stride_, operand_ + first_row / kPack * operand_stride_,
         operand_stride_, (sums != nullptr ? sums : pending_) + keys.begin * sum_stride_, sum_stride_, keys.size(),
         vectors_, words_in(end_row - first_row), sums != nullptr ? Update::Add : Update::Store});
  }

  void add_pending(KeyRange keys, Real* sums) const {
    for (ptrdiff_t row = keys.begin * sum_stride_; row < keys.end * sum_stride_; row += sum_stride_) {
      for (ptrdiff_t at = row; at < row + ptrdiff_t{vectors_} * kLanes; at += kLanes) {
        store(sums + at, load<Reals>(sums + at) + load<Reals>(pending_ + at));
      }
    }
  }

  void write(char* sums, int64_t first_key, Real factor, const Rows& destination) const {
    unpack_rows(tile_of(sums, first_key), sum_stride_, factor, destination);
  }

 private:
  int vectors_;
  ptrdiff_t sum_stride_;
  ptrdiff_t weight_stride_;
  ptrdiff_t operand_stride_;
  Word* weights_;
  Word* operand_;
  Real* pending_;
};

/// Keys of a tile that the same panels see. Products skip the other panels, which matters along a mask's edge.
struct KeyRun {
  KeyRange keys;
  int first_panel;
  int end_panel;
};

/// `seen` has each panel's keys. Returns the number of runs.
inline int find_runs(const KeyRange* seen, int panels, KeyRange tile, KeyRun* runs) {
  int count = 0;
  for (int key = tile.begin; key < tile.end; key += kChunkKeys) {
    KeyRun run{{key, std::min(key + kChunkKeys, tile.end)}, 0, panels};
    while (run.first_panel < panels && seen[run.first_panel].within(run.keys).empty()) ++run.first_panel;
    if (run.first_panel == panels) continue;
    while (seen[run.end_panel - 1].within(run.keys).empty()) --run.end_panel;
    KeyRun* last = count > 0 ? &runs[count - 1] : nullptr;
    if (last != nullptr && last->keys.end == key && last->first_panel == run.first_panel &&
        last->end_panel == run.end_panel) {
      last->keys.end = run.keys.end;
    } else {
      runs[count++] = run;
    }
  }
  return count;
}
