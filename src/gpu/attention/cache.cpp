#include "gpu/attention/cache.h"

#include <algorithm>

#include "core/error.h"
#include "core/scalar.h"
#include "expr/emit.h"
#include "gpu/attention/call.h"
#include "gpu/kernels/attention/cache_arguments.h"

namespace tilewright::gpu {
namespace {

/// Up to here, each token looks through all later ones for its slot, which is quicker than two more launches.
constexpr int64_t kFewTokens = 1024;
constexpr int64_t kBucketsPerToken = 64;
/// Leaves kernels room to count past the end in 32 bits.
constexpr int64_t kMostItems = int64_t{1} << 30;

int32_t counted(int64_t count, std::string_view what) {
  require(count <= kMostItems, "append_cache: ", count, " ", what, " are too many for a GPU");
  return static_cast<int32_t>(count);
}

tw::Transfer transfer_of(const TensorView& source, const TensorView& destination, const TensorView& positions,
                         const TensorView& scale) {
  counted(source.sizes[1] * source.sizes[3], "elements in one token");
  return {rows_of(source),
          rows_of(destination),
          indices_of(positions),
          static_cast<const float*>(scale.data),
          counted(source.sizes[1], "heads"),
          counted(source.sizes[2], "tokens")};
}

tw::CacheArguments arguments_of(const CacheAppend& in, bool with_query) {
  const auto& [cos, sin, interleaved, positions, query_positions] = in.rotation;
  const int64_t pages = in.key_cache.sizes[0];
  const int64_t page_size = in.key_cache.sizes[2];
  const int64_t rows = 2 * in.key.sizes[2] + (with_query ? in.query.sizes[2] : 0);
  return {.key = transfer_of(in.key, in.key_cache, positions, in.key_scale),
          .value = transfer_of(in.value, in.value_cache, {}, in.value_scale),
          .query = with_query
                       ? transfer_of(in.query, in.rotated_query, query_positions ? query_positions : positions, {})
                       : tw::Transfer{},
          .slots = indices_of(in.slots),
          .key_lengths = indices_of(in.key_lengths),
          .key_starts = indices_of(in.key_starts),
          .page_table = indices_of(in.page_table),
          .offsets = indices_of(in.offsets),
          .cos = rows_of(cos),
          .sin = rows_of(sin),
          .capacity = page_size * (in.slots ? pages : (in.page_table ? in.page_table.sizes[1] : 1)),
          .angles = cos ? cos.sizes[0] : 0,
          .pairs = cos ? static_cast<int32_t>(cos.sizes[1]) : 0,
          .batches = counted(in.key.sizes[0], "sequences"),
          .sequences = in.slots ? 0 : counted(in.key_lengths.sizes[0], "sequences"),
          .pages = counted(pages, "pages"),
          .page_size = counted(page_size, "slots in a page"),
          .blocks = counted(in.key.sizes[0] * rows, "keys, values and queries")};
}

/// How many elements move in one access.
int64_t run_of(const TensorView& source, const TensorView& destination, int pairs) {
  const int64_t chunk = 16 / size_of(source.dtype);
  return is_aligned(source) && is_aligned(destination) && pairs % chunk == 0 ? chunk : 1;
}

std::string declarations(const CacheAppend& in, int pairs, bool with_query) {
  const int64_t key_run = run_of(in.key, in.key_cache, pairs);
  return concat("struct C {\nusing Element = ", expr::device_type_name(in.key.dtype),
                ";\nusing Stored = ", expr::device_type_name(in.key_cache.dtype),
                ";\nusing Angle = ", expr::device_type_name((in.rotation.cos ? in.rotation.cos : in.key).dtype),
                ";\nstatic constexpr bool kInterleaved = ", in.rotation.interleaved,
                ";\nstatic constexpr int kKeyRun = ", key_run, ", kValueRun = ", run_of(in.value, in.value_cache, 0),
                ", kQueryRun = ", with_query ? run_of(in.query, in.rotated_query, pairs) : key_run, ";\n};\n");
}

}  // namespace

void append_cache(Gpu& gpu, const CacheAppend& in, const Context& context) {
  require(in.key.dtype != DType::Float64, "append_cache: key has dtype float64, which only the CPU supports");
  const bool with_query = in.query && in.rotation.cos;
  tw::CacheArguments a = arguments_of(in, with_query);
  if (a.blocks == 0) return;
  a.faults = gpu.fault_words();
  const auto launch = [&](std::string_view function, std::string_view config, int64_t blocks) {
    const KernelSource source =
        kernel_source("attention/cache.h", config, function, tw::kCacheThreads, "CacheArguments");
    gpu.launch(gpu.kernel(source), {blocks, tw::kCacheThreads, 0, &a, sizeof(a)}, context);
  };

  Scratch scratch(gpu, context);
  if (const int64_t tokens = int64_t{a.batches} * a.key.tokens; in.slots && tokens > kFewTokens) {
    a.buckets = std::clamp<int64_t>(a.capacity, 1, kBucketsPerToken * tokens);
    a.claims = scratch.allocate<int32_t>(a.buckets);
    gpu.clear(a.claims, a.buckets * sizeof(int32_t), context);
    launch("claim_slots", "struct C;\n", ceil_div(tokens, tw::kCacheThreads));
  }
  launch("append_cache", declarations(in, a.pairs, with_query), a.blocks);
}

}  // namespace tilewright::gpu
