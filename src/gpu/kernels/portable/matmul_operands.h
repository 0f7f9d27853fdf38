// The two operands of a product on their way through shared memory. Each kind gives
//
//   kBytes                      the size of one stage
//   start(stage, depth)         the whole block starts to load C::kDepth depths from there; called in ascending order
//   left or right(stage, index, depth)   the operand for 16 rows or columns, and 16 depths, of a stage that has arrived
//
// Whatever does not exist is loaded as zeros.
#pragma once

#include "matmul/groups.h"

namespace tw {

template <class C>
inline constexpr int kChunkElements = sizeof(Chunk) / sizeof(typename C::Element);

template <class C>
TW_DEVICE void copy_chunk(char* to, const char* from, int available) {
  if constexpr (C::kAligned) {
    copy_async(to, from, available > 0);
  } else {
    using T = typename C::Element;
    Run<T, kChunkElements<C>> run{};
    TW_UNROLL
    for (int n = 0; n < kChunkElements<C>; ++n) {
      if (n < available) run.x[n] = reinterpret_cast<const T*>(from)[n];
    }
    *reinterpret_cast<Chunk*>(to) = bit_cast<Chunk>(run);
  }
}

/// A stage of Height x Width elements, in which each thread copies one column of chunks.
template <class C, int Height, int Width>
struct StageLayout {
  static constexpr int kSize = sizeof(typename C::Element);
  static constexpr int kStride = Width + kChunkElements<C>;
  static constexpr int kBytes = Height * kStride * kSize;
  static constexpr int kAcross = Width / kChunkElements<C>;
  static constexpr int kDown = C::kThreads / kAcross;
  static constexpr int kPasses = (Height + kDown - 1) / kDown;
  static_assert(C::kThreads % kAcross == 0);

  static TW_DEVICE int own_column() { return static_cast<uint32_t>(thread_index()) % kAcross * kChunkElements<C>; }
  static TW_DEVICE int own_row(int pass) { return static_cast<uint32_t>(thread_index()) / kAcross + pass * kDown; }
  static TW_DEVICE bool is_inside(int pass) { return Height % kDown == 0 || own_row(pass) < Height; }
  static TW_DEVICE int offset(int row, int column) { return (row * kStride + column) * kSize; }
};

/// `Count` rows, each of consecutive depths.
template <class C, int Count>
class AlongDepth : public StageLayout<C, Count, C::kDepth> {
  using Layout = StageLayout<C, Count, C::kDepth>;

 public:
  /// `locate(index)` gives a row's address, or null. `anywhere` is an address that exists.
  template <class Locate>
  TW_DEVICE AlongDepth(int depth, const char* anywhere, Locate locate) : available_(depth - Layout::own_column()) {
    TW_UNROLL
    for (int pass = 0; pass < Layout::kPasses; ++pass) {
      const char* row = Layout::is_inside(pass) ? locate(Layout::own_row(pass)) : nullptr;
      present_ |= row != nullptr ? 1U << pass : 0;
      from_[pass] = (row != nullptr ? row : anywhere) + Layout::own_column() * Layout::kSize;
    }
  }

  TW_DEVICE void start(char* stage, int depth) const {
    TW_UNROLL
    for (int pass = 0; pass < Layout::kPasses; ++pass) {
      if (!Layout::is_inside(pass)) continue;
      copy_chunk<C>(stage + Layout::offset(Layout::own_row(pass), Layout::own_column()),
                    from_[pass] + int64_t{depth} * Layout::kSize, (present_ >> pass & 1) != 0 ? available_ - depth : 0);
    }
  }

  TW_DEVICE auto left(const char* stage, int index, int depth) const {
    return load_left<typename C::Operand>(stage + Layout::offset(index, depth), Layout::kStride);
  }
  TW_DEVICE auto right(const char* stage, int index, int depth) const {
    return load_right<typename C::Operand>(stage + Layout::offset(index, depth), Layout::kStride);
  }

 private:
  const char* from_[Layout::kPasses];
  uint32_t present_ = 0;
  int available_;
};

/// A row of `Count` consecutive elements for each depth. `locate(depth)` gives its number among rows `step` apart.
template <class C, int Count, class Locate>
class AcrossDepth : public StageLayout<C, C::kDepth, Count> {
  using Layout = StageLayout<C, C::kDepth, Count>;

 public:
  /// `first` is where this thread's column lies in row 0, and `available` elements exist from there on.
  TW_DEVICE AcrossDepth(int depth, const char* first, int available, int64_t step, Locate locate)
      : first_(first), step_(step), available_(available), depth_(depth), locate_(locate) {
    look_up(0);
  }

  TW_DEVICE void start(char* stage, int depth) {
    TW_UNROLL
    for (int pass = 0; pass < Layout::kPasses; ++pass) {
      if (!Layout::is_inside(pass)) continue;
      copy_chunk<C>(stage + Layout::offset(Layout::own_row(pass), Layout::own_column()), first_ + rows_[pass] * step_,
                    depth + Layout::own_row(pass) < depth_ ? available_ : 0);
    }
    // A stage early, so that the copies need not wait for a gather's indices.
    look_up(depth + C::kDepth);
  }

  TW_DEVICE auto left(const char* stage, int index, int depth) const {
    return load_left_transposed<typename C::Operand>(stage + Layout::offset(depth, index), Layout::kStride);
  }
  TW_DEVICE auto right(const char* stage, int index, int depth) const {
    return load_right_transposed<typename C::Operand>(stage + Layout::offset(depth, index), Layout::kStride);
  }

 private:
  TW_DEVICE void look_up(int depth) {
    TW_UNROLL
    for (int pass = 0; pass < Layout::kPasses; ++pass) {
      const int row = depth + Layout::own_row(pass);
      rows_[pass] = row < depth_ ? locate_(row) : 0;
    }
  }

  const char* first_;
  int64_t step_;
  int available_;
  int depth_;
  Locate locate_;
  int rows_[Layout::kPasses];
};

}  // namespace tw
