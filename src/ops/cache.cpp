// The front end of cache writes: it validates once, for every backend, and picks one.
#include "tilewright/cache.h"

#include <array>

#include "core/scalar.h"
#include "core/views.h"
#include "cpu/attention/cache.h"
#include "gpu/attention/cache.h"
#include "gpu/dispatch.h"
#include "ops/checker.h"
#include "ops/temporary_memory.h"
#include "tilewright/attention.h"
#include "tilewright/rows.h"

namespace tilewright {
namespace {

using ops::Checker;

void check_pair(const Checker& check, std::string_view name, const TensorView& rows, std::string_view cache_name,
                const TensorView& cache) {
  const int64_t size = cache.sizes[3] * (cache.rank == 5 ? cache.sizes[4] : 1);
  check.that(cache.sizes[1] == rows.sizes[1] && size == rows.sizes[3], cache_name,
             " must have the heads and head size of ", name, " (", cache_name, " ", cache, ", ", name, " ", rows, ")");
  check.that(size <= kMaxHeadSize, name, " has head size ", size, "; the limit is ", kMaxHeadSize);
  const bool narrow = is_float8(cache.dtype) && rows.dtype != DType::Float64;
  check.that(cache.dtype == rows.dtype || narrow, cache_name, " has dtype ", cache.dtype, ", but ", name, " has ",
             rows.dtype);
  check.writable(cache_name, cache, false);
}

void check_operands(const Checker& check, const CacheAppend& in) {
  const TensorView& k = in.key;
  check.tensor("key", k, 4);
  check.that(k.dtype >= DType::Float16, "key must have dtype float16, bfloat16, float32 or float64, but has ", k.dtype);
  check.tensor("value", in.value, 4);
  check.like("value", in.value, std::array{k.sizes[0], k.sizes[1], k.sizes[2], in.value.sizes[3]}, k.dtype);
  const TensorView& cache = in.key_cache;
  check.tensor("key_cache", cache, cache.rank == 5 ? 5 : 4);
  check.tensor("value_cache", in.value_cache, 4);
  check_pair(check, "key", k, "key_cache", cache);
  check_pair(check, "value", in.value, "value_cache", in.value_cache);
  check.like("value_cache", in.value_cache,
             std::array{cache.sizes[0], cache.sizes[1], cache.sizes[2], in.value.sizes[3]}, cache.dtype);
  for (const auto& [name, scale] : {std::pair("key_scale", &in.key_scale), std::pair("value_scale", &in.value_scale)}) {
    if (!*scale) continue;
    check.tensor(name, *scale, scale->rank);
    check.dtype(name, *scale, DType::Float32);
    check.that(scale->numel() == 1, name, " must have one element, but has shape ", *scale);
  }
}

void check_per_token(const Checker& check, std::string_view name, const TensorView& list, const TensorView& rows) {
  check.indices(name, list, 2);
  check.shape(name, list, std::array{rows.sizes[0], rows.sizes[2]});
}

void check_placement(const Checker& check, const CacheAppend& in) {
  check.that(!in.slots != !in.key_lengths, "give either slots or key_lengths");
  if (in.slots) {
    check.that(!in.page_table && !in.offsets && !in.key_starts,
               "slots leave no use for page_table, offsets or key_starts");
    check_per_token(check, "slots", in.slots, in.key);
    return;
  }
  int64_t count = in.key.sizes[0];
  if (in.offsets) {
    check.indices("offsets", in.offsets, 1);
    check.that(count == 1, "with offsets, key must have batch 1, but has shape ", in.key);
    count = in.offsets.sizes[0] - 1;
    check.that(count >= 0, "offsets must not be empty");
  }
  const auto per_sequence = [&](std::string_view name, const TensorView& list, int rank) {
    if (!list) return;
    check.indices(name, list, rank);
    check.that(list.sizes[0] == count, name, " must have ", count, " entries, one per sequence, but has shape ", list);
  };
  per_sequence("key_lengths", in.key_lengths, 1);
  per_sequence("key_starts", in.key_starts, 1);
  per_sequence("page_table", in.page_table, 2);
  check.that(in.page_table || in.key_cache.sizes[0] == count, "key_cache must have batch ", count,
             ", one per sequence, but has shape ", in.key_cache);
  const int64_t pages = in.page_table ? std::max<int64_t>(1, in.page_table.sizes[1]) : 1;
  check.that(in.key_cache.sizes[2] <= kMaxSequenceLength / pages, "key_cache is longer than the limit of ",
             kMaxSequenceLength);
}

void check_query(const Checker& check, const CacheAppend& in) {
  const TensorView& q = in.query;
  const TensorView& k = in.key;
  check.tensor("query", q, 4);
  check.like("query", q, std::array{k.sizes[0], q.sizes[1], in.offsets ? k.sizes[2] : q.sizes[2], k.sizes[3]}, k.dtype);
  check.that(k.sizes[1] > 0 ? q.sizes[1] % k.sizes[1] == 0 : q.sizes[1] == 0, "key has ", k.sizes[1],
             " heads, which does not divide query's ", q.sizes[1], " (query ", q, ", key ", k, ")");
  if (!in.rotation.cos) return;
  check.like("rotated_query", in.rotated_query, q.shape(), q.dtype);
  check.writable("rotated_query", in.rotated_query, true);
  if (in.rotation.query_positions) {
    check_per_token(check, "query_positions", in.rotation.query_positions, q);
  } else {
    check.that(!in.rotation.positions || q.sizes[2] == k.sizes[2],
               "query and key differ in length, so positions need query_positions too");
  }
}

void check_rotation(const Checker& check, const CacheAppend& in) {
  const auto& [cos, sin, interleaved, positions, query_positions] = in.rotation;
  check.that(in.query || !query_positions, "query_positions need a query");
  if (!cos && !sin) {
    check.that(!positions && !query_positions && !interleaved && !in.rotated_query,
               "positions, query_positions and interleaved need cos and sin");
    return;
  }
  check.tensor("cos", cos, 2);
  check.that(cos.dtype >= DType::Float16, "cos must have a float dtype, but has ", cos.dtype);
  check.like("sin", sin, cos.shape(), cos.dtype);
  check.that(2 * cos.sizes[1] <= in.key.sizes[3], "cos has ", cos.sizes[1],
             " columns, which is more than half of key's head size ", in.key.sizes[3]);
  check.that(positions || !in.slots, "with slots, cos and sin need positions");
  if (positions) check_per_token(check, "positions", positions, in.key);
}

bool overlaps_cache(const CacheAppend& in, const TensorView& tensor) {
  return overlap(tensor, in.key_cache) || overlap(tensor, in.value_cache);
}

void check_overlap(const Checker& check, const CacheAppend& in) {
  check.that(!overlaps_cache(in, in.rotated_query), "rotated_query overlaps key_cache or value_cache");
  for (const auto& [name, list] : {std::pair("slots", &in.slots),
                                   {"key_lengths", &in.key_lengths},
                                   {"key_starts", &in.key_starts},
                                   {"page_table", &in.page_table},
                                   {"offsets", &in.offsets},
                                   {"positions", &in.rotation.positions},
                                   {"query_positions", &in.rotation.query_positions}}) {
    check.that(!overlaps_cache(in, *list) && !overlap(*list, in.rotated_query), name,
               " overlaps key_cache, value_cache or rotated_query");
  }
}

/// Replaces each floating-point input that the call may overwrite with a copy.
CacheAppend copy_overlapping_inputs(CacheAppend in, ops::TemporaryMemory& memory, const Context& context) {
  // Without a rotation nothing reads the query.
  if (!in.rotation.cos) in.query = {};
  for (TensorView* input :
       {&in.key, &in.value, &in.query, &in.key_scale, &in.value_scale, &in.rotation.cos, &in.rotation.sin}) {
    const bool is_rotated_in_place = input == &in.query && coincide(in.query, in.rotated_query);
    if (is_rotated_in_place || !(overlaps_cache(in, *input) || overlap(*input, in.rotated_query))) continue;
    const TensorView copy = memory.allocate(dense_like(*input, true));
    gated({named_activation("identity"), *input}, copy, context);
    *input = copy;
  }
  return in;
}

void write_caches(gpu::Gpu* gpu, const CacheAppend& in, const Context& context) {
  if (gpu != nullptr) return gpu::append_cache(*gpu, in, context);
  cpu::append_cache(in, context);
}

/// For caches that share memory, which one pass would write in no fixed order.
void write_keys_then_values(gpu::Gpu* gpu, const CacheAppend& in, const Context& context) {
  CacheAppend pass = in;
  pass.value = columns(in.value, 0, 0);
  pass.value_cache = columns(in.value_cache, 0, 0);
  write_caches(gpu, pass, context);
  pass.key = in.value;
  pass.key_cache = in.value_cache;
  pass.key_scale = in.value_scale;
  pass.rotation = {};
  pass.query = pass.rotated_query = {};
  write_caches(gpu, pass, context);
}

}  // namespace

void append_cache(const CacheAppend& append, const Context& context) {
  const Checker check("append_cache", "key", append.key.device);
  check_operands(check, append);
  check_placement(check, append);
  check_rotation(check, append);
  if (append.query) check_query(check, append);
  check_overlap(check, append);
  gpu::dispatch("append_cache", append.key.device, [&](gpu::Gpu* gpu) {
    ops::TemporaryMemory memory(gpu, context);
    const CacheAppend separated = copy_overlapping_inputs(append, memory, context);
    (overlap(append.key_cache, append.value_cache) ? write_keys_then_values : write_caches)(gpu, separated, context);
  });
}

}  // namespace tilewright
