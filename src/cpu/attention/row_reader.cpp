#include "cpu/attention/row_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/scalar.h"
#include "cpu/simd/target.h"

namespace tilewright::cpu {
namespace {

/// A row is `runs` runs of `run_length` elements. Steps are in bytes.
struct RowLayout {
  int64_t runs;
  int64_t run_step;
  int64_t run_length;
  int64_t element_step;
};

RowLayout layout_of(const TensorView& tensor) {
  const int64_t bytes = size_of(tensor.dtype);
  if (tensor.rank == 4) return {1, 0, tensor.sizes[3], tensor.strides[3] * bytes};
  return {tensor.sizes[3], tensor.strides[3] * bytes, tensor.sizes[4], tensor.strides[4] * bytes};
}

constexpr int kVectorBytes = 16;

template <bool High, class V, size_t... Lane>
V zip(V a, V b, std::index_sequence<Lane...> /*lanes*/) {
  constexpr size_t kCount = sizeof...(Lane);
  return __builtin_shufflevector(a, b, ((High ? kCount / 2 : 0) + Lane / 2 + Lane % 2 * kCount)...);
}

/// Copies a square of elements from a tensor in which the rows, not their elements, are consecutive.
template <class T>
void transpose_square(const char* from, int64_t element_step, char* to, int64_t row_bytes) {
  constexpr int kSide = kVectorBytes / sizeof(T);
  constexpr auto kLanes = std::make_index_sequence<kSide>{};
  std::array<Vector<T, kSide>, kSide> square;
  TILEWRIGHT_UNROLL
  for (int n = 0; n < kSide; ++n) std::memcpy(&square[n], from + n * element_step, kVectorBytes);
  TILEWRIGHT_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    const auto before = square;
    TILEWRIGHT_UNROLL
    for (int n = 0; n < kSide / 2; ++n) {
      square[2 * n] = zip<false>(before[n], before[n + kSide / 2], kLanes);
      square[2 * n + 1] = zip<true>(before[n], before[n + kSide / 2], kLanes);
    }
  }
  TILEWRIGHT_UNROLL
  for (int n = 0; n < kSide; ++n) std::memcpy(to + n * row_bytes, &square[n], kVectorBytes);
}

template <size_t Bytes>
void copy_spaced(const char* from, int64_t step, int64_t count, char* to) {
  TILEWRIGHT_PRAGMA(GCC unroll 4)
  for (int64_t n = 0; n < count; ++n) std::memcpy(to + n * Bytes, from + n * step, Bytes);
}

/// The two fast cases are the key and the value layout of vLLM's paged cache.
template <class T>
void gather(const Rows& rows, RowLayout layout, char* to) {
  const int count = rows.count;
  constexpr int kSide = kVectorBytes / sizeof(T);
  const int64_t run_bytes = layout.run_length * sizeof(T);
  const int64_t row_bytes = layout.runs * run_bytes;
  const auto starts_square = [&](int row) {
    if (layout.runs != 1 || layout.run_length % kSide != 0 || row + kSide > count) return false;
    for (int n = 1; n < kSide; ++n) {
      if (rows.pointers[row + n] != rows.pointers[row] + n * sizeof(T)) return false;
    }
    return true;
  };
  for (int row = 0; row < count;) {
    const char* from = rows.row<char>(row);
    char* copy = to + row * row_bytes;
    if (starts_square(row)) {
      for (int64_t n = 0; n < layout.run_length; n += kSide) {
        transpose_square<T>(from + n * layout.element_step, layout.element_step, copy + n * sizeof(T), row_bytes);
      }
      row += kSide;
      continue;
    }
    if (layout.element_step == sizeof(T) && run_bytes == kVectorBytes) {
      copy_spaced<kVectorBytes>(from, layout.run_step, layout.runs, copy);
    } else {
      for (int64_t run = 0; run < layout.runs; ++run) {
        copy_spaced<sizeof(T)>(from + run * layout.run_step, layout.element_step, layout.run_length,
                               copy + run * run_bytes);
      }
    }
    ++row;
  }
}

}  // namespace

RowReader::RowReader(const TensorView& tensor, int capacity, Arena& arena)
    : tensor_(tensor), pointers_(arena.allocate<char*>(capacity)) {
  const RowLayout layout = layout_of(tensor);
  const int64_t bytes = size_of(tensor.dtype);
  width_ = static_cast<int>(layout.runs * layout.run_length);
  const bool dense_runs = layout.run_length <= 1 || layout.element_step == bytes;
  if (!dense_runs || (layout.runs > 1 && layout.run_step != layout.run_length * bytes)) {
    copies_ = arena.allocate<char*>(capacity);
    char* const memory = arena.allocate(capacity * bytes * width_);
    for (int row = 0; row < capacity; ++row) copies_[row] = memory + row * bytes * width_;
  }
}

Rows RowReader::rows(const RowBlock& block) const {
  const int64_t bytes = size_of(tensor_.dtype);
  block.for_each_row([&](int row, int64_t h, int64_t i) {
    pointers_[row] = static_cast<char*>(tensor_.data) + block.offset(tensor_, h, i) * bytes;
  });
  return located(block.rows, 0);
}

void RowReader::locate_keys(const RowBlock& block, const TensorView& page_table, int64_t first, int count) const {
  find(block, page_table, first, std::span(pointers_, count), tensor_.strides[2] * size_of(tensor_.dtype));
}

Rows RowReader::located(int count, int64_t head) const {
  const Rows in_place{pointers_, count, width_, tensor_.dtype, head * head_bytes()};
  if (copies_ == nullptr) return in_place;
  const int bytes = size_of(tensor_.dtype);
  auto* copy = bytes == 1 ? gather<uint8_t>
                          : (bytes == 2 ? gather<uint16_t> : (bytes == 4 ? gather<uint32_t> : gather<uint64_t>));
  copy(in_place, layout_of(tensor_), copies_[0]);
  return {copies_, count, width_, tensor_.dtype};
}

Rows RowReader::footprint(const RowBlock& block, const TensorView& page_table, int64_t first, int count,
                          char** pointers) const {
  const int64_t step = copies_ == nullptr ? tensor_.strides[2] : width_;
  find(block, page_table, first, std::span(pointers, count), step * size_of(tensor_.dtype));
  return {pointers, count, width_, tensor_.dtype};
}

void RowReader::find(const RowBlock& block, const TensorView& page_table, int64_t first, std::span<char*> rows,
                     int64_t step) const {
  const Sequence& sequence = *block.sequence;
  const int64_t page_size = tensor_.sizes[2];
  int64_t slot = sequence.key_begin + first;
  int64_t column = 0;
  if (page_table && !rows.empty()) {
    column = slot / page_size;
    slot %= page_size;
  }
  for (int64_t key = 0; key < std::ssize(rows); ++column, slot = 0) {
    const int64_t page =
        page_table ? read_int(page_table, page_table.offset(sequence.index, column)) : sequence.key_batch;
    char* row = tensor_.address(page, block.key_head, slot);
    const int64_t end = std::min<int64_t>(std::ssize(rows), key + page_size - slot);
    for (; key < end; ++key, row += step) rows[key] = row;
  }
}

}  // namespace tilewright::cpu
