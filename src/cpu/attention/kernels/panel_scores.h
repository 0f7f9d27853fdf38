// What the forward and backward kernels share. Both hold scores as [key][query], with a panel of queries along the
// lanes, so that a softmax needs no sums across lanes.
#pragma once

/// Rows of a block that one micro-kernel call covers.
struct Panel {
  int index;
  int first_row;
  int rows;
  int vectors;

  Panel(const RowBlock& block, int panel)
      : index(panel),
        first_row(panel * kPanelLanes),
        rows(std::min(kPanelLanes, block.rows - first_row)),
        vectors(vectors_in(rows)) {}
};

constexpr int panels_in(int rows) { return (rows + kPanelLanes - 1) / kPanelLanes; }

template <class T>
T* at_key(T* grid, int key) {
  return grid + ptrdiff_t{key} * kPanelLanes;
}

/// Calls `visit` with the number of vectors as a constant, so that per-vector state stays in registers.
template <int Vectors = kPanelVectors, class Visitor>
TILEWRIGHT_INLINE void with_vectors(int vectors, const Visitor& visit) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      with_vectors<Vectors - 1>(vectors, visit);
      return;
    }
  }
  visit(std::integral_constant<int, Vectors>{});
}

/// One tile of keys or values, packed as the broadcast operand of a product.
class PackedTile {
 public:
  PackedTile(int tile_keys, int width, Arena& arena)
      : width_(width), stride_(padded_stride(width)), words_(arena.allocate<Word>(int64_t{tile_keys} * stride_)) {}

  /// The forward and the backward pass must find the same scores, so this depends on the sequence alone.
  void begin_sequence(const AttentionPlan& plan, const Sequence& sequence) {
    // With few rows, PyTorch's sums run along the lanes. Short ones are as accurate, and packing hides their cost.
    const bool few_rows =
        !plan.in.batch_invariant && sequence.query_length * plan.in.query.sizes[1] <= 32 * plan.in.key.sizes[1];
    const int short_chain = width_ <= 32 ? 8 : 16;
    chain_ = plan.in.query.dtype != DType::Float32 ? 128 : (few_rows ? short_chain : 64);
  }

  /// For `multiply_into`. `rows` are the tile's keys.
  void pack_by_key(const Rows& rows, const Tile& tile) const {
    pack_along(rows, words_ + tile.keys.begin * stride_, stride_);
    clear_gaps(tile, kChunkKeys);
  }
  /// For `accumulate_into`. Where a word is one element, either packing serves both.
  void pack_by_element(const Rows& rows, const Tile& tile) const {
    pack_across(rows, words_ + tile.keys.begin / kPack * stride_, stride_);
    clear_gaps(tile, kChunkKeys / kPack);
  }

  /// grid[key][lane] = the product of this key with that lane of `operand`.
  void multiply_into(Real* grid, KeyRange keys, const Word* operand, int vectors) const {
    const int depth = words_in(width_);
    for (int d = 0; d == 0 || d < depth; d += chain_) {
      multiply<Order::RowMajor, Blocking::Short>(
          {words_ + keys.begin * stride_ + d, stride_, at_key(operand, d), kPanelLanes, at_key(grid, keys.begin),
           kPanelLanes, keys.size(), vectors, std::min(chain_, depth - d), d == 0 ? Update::Store : Update::Add});
    }
  }

  /// The product of each lane of two operands, in the order of sums that `multiply_into` has.
  [[nodiscard]] Reals multiply_lanes(const Word* left, const Word* right) const {
    Reals total{};
    for (int first = 0, depth = words_in(width_); first < depth; first += chain_) {
      Reals sum{};
      for (int d = first; d < std::min(first + chain_, depth); ++d)
        sum = dot(load<Words>(at_key(left, d)), load<Words>(at_key(right, d)), sum);
      total += sum;
    }
    return total;
  }

  /// sums[element][lane] += the keys' elements times weights[key / kPack][lane], after rescaling if that is given.
  void accumulate_into(Real* sums, KeyRange keys, const Word* weights, ptrdiff_t weight_stride, int vectors,
                       const Real* rescale = nullptr) const {
    for (int first = keys.begin / kPack, end = words_in(keys.end); first < end; rescale = nullptr) {
      const int depth = std::min(end - first, 2 * chain_ - first % (2 * chain_));
      multiply<Order::DepthMajor, Blocking::Short>(
          {words_ + first * stride_, stride_, weights + first * weight_stride, weight_stride, sums, kPanelLanes, width_,
           vectors, depth, rescale != nullptr ? Update::RescaleAndAdd : Update::Add, rescale, first});
      first += depth;
    }
  }

 private:
  /// A cache that is paged by its mask has unused pages in the gaps, and even a weight of zero would keep their NaN.
  void clear_gaps(const Tile& tile, int chunk_rows) const {
    for (uint64_t gaps = tile.gaps; gaps != 0; gaps &= gaps - 1) {
      std::fill_n(words_ + std::countr_zero(gaps) * chunk_rows * stride_, chunk_rows * stride_, 0);
    }
  }

  int width_;
  /// The longest sum over elements in one register, and half that over keys. It keeps the operand in the first-level
  /// cache, and fp32 errors small.
  int chain_ = 0;
  ptrdiff_t stride_;
  Word* words_;
};

/// Sets the hidden pairs among `keys` to -inf. `scores` starts at the first of them.
inline void hide_pairs(Real* scores, KeyRange keys, const Cover& cover, const int32_t* mask) {
  const KeyRange masked = cover.masked.within(keys);
  for (int n = masked.begin * kPanelLanes; n < masked.end * kPanelLanes; n += kLanes) {
    Real* at = scores + (n - keys.begin * kPanelLanes);
    store(at, select(load<Masks>(mask + n), load<Reals>(at), splat<Reals>(-kInfinity)));
  }
  // A last word that lacks its second key gets one without weight.
  if (keys.size() % kPack != 0) std::fill_n(at_key(scores, keys.size()), kPanelLanes, -kInfinity);
}

/// What to subtract from scores whose greatest is `top`. A row that has seen no key yet must avoid -inf - -inf.
TILEWRIGHT_INLINE Reals shift_for(Reals top) { return top == -kInfinity ? Reals{} : top; }
