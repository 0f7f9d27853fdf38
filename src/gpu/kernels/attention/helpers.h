// The small kernels around the main ones. All run kHelperThreads threads per block.
#pragma once

#include "attention/results.h"

namespace tw {

struct RowIndex {
  int batch, head, position;

  TW_DEVICE RowIndex(int64_t number, int heads, int positions)
      : batch(number / positions / heads), head(number / positions % heads), position(number % positions) {}
  [[nodiscard]] TW_DEVICE char* in(const RowTensor& tensor) const { return row_at(tensor, batch, head, position); }
  [[nodiscard]] TW_DEVICE float& scalar(const RowTensor& tensor) const { return *reinterpret_cast<float*>(in(tensor)); }
};

/// Over the block, in a fixed order. Uses kHelperThreads floats of shared memory.
template <class Combine>
TW_DEVICE float reduce_block(float x, Combine combine) {
  auto* partial = reinterpret_cast<float*>(shared_memory());
  TW_UNROLL
  for (int lanes = 1; lanes < kWaveSize; lanes *= 2) x = combine(x, shuffle_xor(x, lanes));
  sync_block();
  if (lane_index() == 0) partial[thread_index() / kWaveSize] = x;
  sync_block();
  x = partial[0];
  for (int wave = 1; wave < kHelperThreads / kWaveSize; ++wave) x = combine(x, partial[wave]);
  return x;
}

TW_DEVICE float sum_block(float x) {
  return reduce_block(x, [](float a, float b) { return a + b; });
}

/// One block per row.
template <class C>
TW_DEVICE void merge_splits(const Arguments& a) {
  const RowIndex row(block_index(), a.query_heads, a.query_positions);
  const int64_t first = int64_t{block_index()} * a.splits;
  const Statistics* parts = reinterpret_cast<const Statistics*>(a.partial_statistics) + first;
  float* weights = reinterpret_cast<float*>(shared_memory()) + kHelperThreads;
  float top = -infinity();
  for (int n = thread_index(); n < a.splits; n += kHelperThreads) top = max_number(top, parts[n].maximum);
  top = reduce_block(top, [](float x, float y) { return max_number(x, y); });
  float sum = 0;
  for (int n = thread_index(); n < a.splits; n += kHelperThreads) {
    weights[n] = parts[n].sum == 0 ? 0 : exp(parts[n].maximum - top);
    sum += weights[n] * parts[n].sum;
  }
  const float factor = finish_row<C>(a, row.batch, row.head, row.position, {top, sum_block(sum)}, thread_index() == 0);
  const int width = a.out.width;
  for (int d = thread_index(); d < width; d += kHelperThreads) {
    float total = 0;
    for (int n = 0; factor != 0 && n < a.splits; n += 16) {
      TW_UNROLL
      for (int m = n; m < n + 16; ++m) {
        if (m < a.splits) total = fma(weights[m], a.partial_values[(first + m) * width + d], total);
      }
    }
    reinterpret_cast<typename C::Element*>(row.in(a.out))[d] = from_float<typename C::Element>(total * factor);
  }
}

/// kRowThreads threads per row.
template <class C>
TW_DEVICE void find_deltas(const Arguments& a) {
  using T = typename C::Element;
  const int64_t rows = row_number(a, a.query_batches, 0, 0);
  const int64_t number = (int64_t{block_index()} * kHelperThreads + thread_index()) / kRowThreads;
  const RowIndex row(minimum(number, rows - 1), a.query_heads, a.query_positions);
  constexpr int kRun = C::kAlignedQueries ? sizeof(Chunk) / sizeof(T) : 1;
  float sum = 0;
  for (int d = thread_index() % kRowThreads * kRun; d < a.out.width; d += kRowThreads * kRun) {
    const auto out = *reinterpret_cast<const Run<T, kRun>*>(row.in(a.out) + d * a.out.element_step);
    const auto upstream = *reinterpret_cast<const Run<T, kRun>*>(row.in(a.grad_out) + d * a.grad_out.element_step);
    TW_UNROLL
    for (int n = 0; n < kRun; ++n) sum = fma(to_float(out.x[n]), to_float(upstream.x[n]), sum);
  }
  TW_UNROLL
  for (int lanes = 1; lanes < kRowThreads; lanes *= 2) sum += shuffle_xor(sum, lanes);
  if (number >= rows || thread_index() % kRowThreads != 0) return;
  if (a.grad_lse.data != nullptr) sum -= row.scalar(a.grad_lse);
  row.scalar(a.delta) = row.scalar(a.lse) == -infinity() ? 0 : sum;
}

/// One block per head.
template <class C>
TW_DEVICE void sum_sink_gradients(const Arguments& a) {
  using Sink = typename C::Sink;
  const int head = block_index();
  const auto sink = op::load<float, Sink>(reinterpret_cast<Word>(a.sinks), head * a.sink_step);
  float sum = 0;
  for (int64_t n = thread_index(); n < int64_t{a.query_batches} * a.query_positions; n += kHelperThreads) {
    RowIndex row(n, 1, a.query_positions);
    row.head = head;
    if (abs(row.scalar(a.lse)) != infinity()) sum -= exp(sink - row.scalar(a.lse)) * row.scalar(a.delta);
  }
  sum = sum_block(sum);
  if (thread_index() == 0) static_cast<Sink*>(a.grad_sinks)[head * a.grad_sink_step] = round_to<Sink>(sum);
}

template <class T>
TW_DEVICE void fill_row(const RowTensor& tensor, const RowIndex& row, float value) {
  if (tensor.data == nullptr) return;
  for (int d = thread_index() % kRowThreads; d < tensor.width; d += kRowThreads) {
    reinterpret_cast<T*>(row.in(tensor))[d] = from_float<T>(value);
  }
}

/// Sets the packed rows that belong to no sequence, or all rows to NaN if an offset is bad. Runs after the main kernel,
/// with kHelperThreads positions per block.
template <class C>
TW_DEVICE void fill_unused_rows(const Arguments& a) {
  using T = typename C::Element;
  const int64_t begin = entry(a.query_offsets, 0);
  const int64_t end = entry(a.query_offsets, a.sequences);
  float disorder = begin < 0 || end > a.query_positions ? 1 : 0;
  for (int b = thread_index(); b < a.sequences; b += kHelperThreads) {
    if (entry(a.query_offsets, b) > entry(a.query_offsets, b + 1)) disorder = 1;
  }
  const bool bad = sum_block(disorder) != 0;
  if (bad) a.faults[kBadOffsets] = 1;
  const float zero = bad ? not_a_number() : 0;
  for (int n = thread_index() / kRowThreads; n < kHelperThreads; n += kHelperThreads / kRowThreads) {
    const int position = block_index() * kHelperThreads + n;
    if (position >= a.query_positions || (!bad && position >= begin && position < end)) continue;
    for (int head = 0; head < a.query_heads; ++head) {
      const RowIndex row(row_number(a, 0, head, position), a.query_heads, a.query_positions);
      if (a.grad_query.data != nullptr) {
        fill_row<T>(a.grad_query, row, zero);
      } else {
        fill_row<T>(a.out, row, zero);
        fill_row<float>(a.lse, row, zero - infinity());
        fill_row<float>(a.lse_residual, row, zero);
        fill_row<float>(a.max_scores, row, zero - infinity());
      }
    }
  }
}

/// For keys that no sequence may cover. kRowThreads threads per row.
template <class C>
TW_DEVICE void clear_key_gradients(const Arguments& a) {
  const int64_t number = (int64_t{block_index()} * kHelperThreads + thread_index()) / kRowThreads;
  const RowIndex row(number, a.key_heads, a.key_positions);
  if (row.batch >= a.key_batches) return;
  fill_row<typename C::Element>(a.grad_key, row, 0);
  fill_row<typename C::Element>(a.grad_value, row, 0);
}

}  // namespace tw
