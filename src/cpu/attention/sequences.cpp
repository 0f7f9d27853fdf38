#include "cpu/attention/sequences.h"

#include <limits>

#include "core/error.h"
#include "core/scalar.h"

namespace tilewright::cpu {
namespace {

int64_t entry(const TensorView& list, int64_t index, std::string_view name, int64_t low, int64_t high) {
  const int64_t value = read_int(list, list.offset(index));
  require<std::out_of_range>(value >= low && value <= high, "attention: ", name, "[", index, "] is ", value,
                             ", but must lie in [", low, ", ", high, "]");
  return value;
}

void check_pages(const AttentionInputs& in, const Sequence& sequence) {
  if (sequence.key_length == 0) return;
  const int64_t page_size = in.key.sizes[2];
  const int64_t end = ceil_div(sequence.key_begin + sequence.key_length, page_size);
  for (int64_t column = sequence.key_begin / page_size; column < end; ++column) {
    const int64_t page = read_int(in.page_table, in.page_table.offset(sequence.index, column));
    require<std::out_of_range>(page >= 0 && page < in.key.sizes[0], "attention: page_table[", sequence.index, ",",
                               column, "] is ", page, ", but key has ", in.key.sizes[0], " pages");
  }
}

void find_keys(const AttentionInputs& in, Sequence& sequence) {
  const int64_t b = sequence.index;
  int64_t slots = in.key.sizes[2] * (in.page_table ? in.page_table.sizes[1] : 1);
  if (in.key_offsets) {
    // With pages, the offsets give only the lengths.
    const int64_t most = in.page_table ? std::numeric_limits<int64_t>::max() - slots : slots;
    const int64_t begin = entry(in.key_offsets, b, "key_offsets", 0, most);
    slots = entry(in.key_offsets, b + 1, "key_offsets", begin, in.page_table ? begin + slots : slots) - begin;
    if (!in.page_table) sequence.key_begin = begin;
  } else if (in.key.sizes[0] > 1) {
    sequence.key_batch = b;
  }
  const int64_t end = in.key_lengths ? entry(in.key_lengths, b, "key_lengths", 0, slots) : slots;
  const int64_t start = in.key_starts ? entry(in.key_starts, b, "key_starts", 0, end) : 0;
  sequence.key_begin += start;
  sequence.key_length = end - start;
  if (in.page_table) check_pages(in, sequence);
}

}  // namespace

std::vector<Sequence> find_sequences(const AttentionInputs& in) {
  std::vector<Sequence> sequences(in.query_offsets ? in.query_offsets.sizes[0] - 1 : in.query.sizes[0]);
  const int64_t positions = in.query.sizes[2];
  for (int64_t b = 0; b < std::ssize(sequences); ++b) {
    Sequence& sequence = sequences[b];
    sequence.index = b;
    if (in.query_offsets) {
      const int64_t begin = entry(in.query_offsets, b, "query_offsets", 0, positions);
      sequence.query_begin = begin;
      sequence.query_length = entry(in.query_offsets, b + 1, "query_offsets", begin, positions) - begin;
    } else {
      sequence.query_batch = b;
      sequence.query_length = positions;
    }
    find_keys(in, sequence);
  }
  return sequences;
}

void fill_positions(const TensorView& tensor, int64_t begin, int64_t end, double value) {
  if (begin == end) return;
  const int64_t width = tensor.rank == 4 ? tensor.sizes[3] : 1;
  visit_writable(tensor.dtype, [&]<class T>(T) {
    for (int64_t b = 0; b < tensor.sizes[0]; ++b) {
      for (int64_t h = 0; h < tensor.sizes[1]; ++h) {
        for (int64_t i = begin; i < end; ++i) {
          std::fill_n(static_cast<T*>(tensor.data) + tensor.offset(b, h, i), width, round_to<T>(value));
        }
      }
    }
  });
}

void fill_unused_rows(const TensorView& tensor, const std::vector<Sequence>& sequences, double value) {
  if (!tensor) return;
  const bool none = sequences.empty();
  fill_positions(tensor, 0, none ? 0 : sequences.front().query_begin, value);
  fill_positions(tensor, none ? 0 : sequences.back().query_begin + sequences.back().query_length, tensor.sizes[2],
                 value);
}

}  // namespace tilewright::cpu
