#include "gpu/attention/hopper.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "core/error.h"
#include "core/scalar.h"
#include "gpu/hopper.h"

namespace tilewright::gpu {
namespace {

constexpr int kBlockRows = 128;
constexpr int kBarrierAndNoteBytes = 512;

bool splits(const AttentionCall& call) { return call.in.query.dtype == DType::Float32; }

int padded(int64_t width) { return static_cast<int>(round_up(width, kPanelColumns)); }

Tiling tiling_of(const AttentionCall& call, int stream_rows) {
  return {.head_size = padded(call.arguments.query.width),
          .value_size = padded(call.arguments.value.width),
          .threads = 3 * kGroupThreads,
          .wave_tiles = 1,
          .block_rows = kBlockRows,
          .stream_rows = stream_rows,
          .slices = 1,
          .slice_width = padded(call.arguments.value.width),
          .block_heads = 1,
          .shared_bytes = call.gpu.properties().shared_bytes};
}

/// Whether a row of some operand takes more than 256 bytes.
bool is_wide(const AttentionCall& call) {
  return std::max(call.arguments.query.width, call.arguments.value.width) * size_of(call.in.query.dtype) > 256;
}

/// Without the call's functions, so that a new mask does not compile the kernel again.
Variant helper_variant(Pass pass, Tiling tiling) {
  tiling.threads = tw::kHelperThreads;
  tiling.shared_bytes = 0;
  return {pass, tiling, &kNoFunction, &kNoFunction, &kNoFunction};
}

}  // namespace

std::optional<std::string_view> hopper_obstacle(const AttentionCall& call, const TensorView& grad_out) {
  const AttentionInputs& in = call.in;
  const TilingRequest request = call.request(Pass::Forward);
  if (const auto obstacle = hopper_obstacle(call.gpu)) return obstacle;
  if (in.key.dtype != in.query.dtype) return "keys are 8-bit";
  if (call.uses_tf32()) return "products are TF32";
  if (in.page_table) return "keys are paged";
  if (in.batch_invariant) return "batch_invariant needs one kernel for all lengths";
  if (in.key_splits > 1) return "keys are split";
  if (request.typical_queries < kBlockRows / 2) return "there are few queries";
  if (std::max(request.head_size, request.value_size) * request.element_bytes > 512) return "heads are too wide";
  if (in.query.numel() == 0 || in.value.numel() == 0) return "a tensor is empty";
  if (splits(call)) return std::nullopt;
  if (!call.aligned_queries || !call.aligned_results || !fits_tensor_map(in.query) || !fits_tensor_map(in.key) ||
      !fits_tensor_map(in.value) || (grad_out && !fits_tensor_map(grad_out))) {
    return "a tensor is broadcast, or its rows are not consecutive and aligned to 16 bytes";
  }
  return std::nullopt;
}

Tiling hopper_forward_tiling(const AttentionCall& call) {
  const tw::AttentionArguments& a = call.arguments;
  const bool roomy = splits(call) ? !is_wide(call) && !call.request(Pass::Forward).heavy_pairs
                                  : a.value.width <= 128 && a.query.width <= 192;
  return tiling_of(call, roomy ? 128 : 64);
}

/// A kernel that is built on hopper/streams.h.
struct HopperCall::Job {
  Pass pass;
  int stream_rows = 64;
  bool finds_keys = false;
  bool finds_values = false;
  bool sums_queries = false;
};

HopperCall::HopperCall(AttentionCall& call, const TensorView& grad_out)
    : call_(call), query_(call.in.query), key_(call.in.key), value_(call.in.value), grad_out_(grad_out) {
  if (splits(call)) split_operands();
}

void HopperCall::split_operands() {
  tw::AttentionArguments& a = call_.arguments;
  const auto replace = [&](TensorView& tensor) -> tw::SplitTensor {
    if (!tensor) return {};
    const auto& sizes = tensor.sizes;
    const int64_t rows = sizes[0] * sizes[1] * sizes[2];
    const int64_t width = 2 * padded(sizes[3]);
    tensor = {call_.scratch.allocate<uint16_t>(rows * width),
              DType::Float16,
              {sizes[0], sizes[1], sizes[2], width},
              tensor.device};
    return {tensor.data, call_.scratch.allocate<float>(rows)};
  };
  arguments_.split_query = replace(query_);
  arguments_.split_key = replace(key_);
  arguments_.split_value = replace(value_);
  arguments_.split_grad_out = replace(grad_out_);
  const int64_t flags = int64_t{a.sequences} * a.key_heads;
  a.irregular = call_.scratch.allocate<int32_t>(flags);
  call_.gpu.clear(a.irregular, flags * sizeof(int32_t), call_.context);

  Tiling tiling = tiling_of(call_, 64);
  tiling.block_rows = tiling.stream_rows;
  const Variant variant = helper_variant(Pass::Forward, tiling);
  const int64_t blocks = call_.lay_out_tiles(variant) + int64_t{a.columns.slots} * a.key_heads;
  arguments_.attention = a;
  launch("split_rows.h", "hopper_split_rows", variant, "kSplit = true", blocks);
}

void HopperCall::launch(std::string_view header, std::string_view function, const Variant& variant,
                        std::string_view flags, int64_t blocks) const {
  call_.launch(call_.source(concat("hopper/", header), function, variant, flags, "HopperArguments"), blocks,
               variant.tiling.threads, variant.tiling.shared_bytes, arguments_);
}

int64_t HopperCall::prepare(const Variant& variant) {
  const int64_t blocks = call_.lay_out_tiles(variant);
  call_.summarise_mask(variant);
  arguments_.attention = call_.arguments;
  const auto map_of = [&](const TensorView& tensor, const tw::TileAxis& axis) {
    return panel_map(call_.gpu, tensor, axis.tile);
  };
  arguments_.query = map_of(query_, call_.arguments.rows);
  if (grad_out_) arguments_.grad_out = map_of(grad_out_, call_.arguments.rows);
  arguments_.key = map_of(key_, call_.arguments.columns);
  arguments_.value = map_of(value_, call_.arguments.columns);
  return blocks;
}

void HopperCall::stream(const Job& job) {
  const Tiling tiling = tiling_of(call_, job.stream_rows);
  const Variant variant = call_.variant(job.pass, tiling);
  const int64_t blocks = prepare(variant);

  // Mirrors Streams. Buffers are added to its two rings in turn, while they fit.
  const bool owns_second = job.pass == Pass::QueryGradient || job.finds_keys;
  const int first_row_bytes = tiling.head_size * size_of(call_.in.query.dtype);
  const int second_row_bytes = tiling.value_size * size_of(call_.in.query.dtype);
  const int note_row_bytes =
      (job.pass != Pass::KeyGradients ? 0 : (call_.fuses_scale() ? 8 : 16)) + (splits(call_) ? 8 : 0);
  const std::array stage_bytes = {job.stream_rows * (first_row_bytes + note_row_bytes),
                                  job.stream_rows * second_row_bytes};
  int room = tiling.shared_bytes - kBarrierAndNoteBytes -
             kBlockRows * (first_row_bytes + (owns_second ? second_row_bytes : 0)) -
             (job.sums_queries ? 3 * kBlockRows * job.stream_rows * 2 : 0);
  std::array stages = {0, 0};
  for (int n = 0; n < 6 && (room -= stage_bytes.at(n % 2)) >= 0; ++n) ++stages.at(n % 2);

  const std::string flags = concat(
      "kMaySplit = false, kSplit = ", splits(call_), ", kOwnsSecond = ", owns_second,
      ", kSharedKeys = ", call_.shares_keys() && call_.arguments.sequences > 1, ", kFindsKeys = ", job.finds_keys,
      ", kFindsValues = ", job.finds_values, ", kSumsQueries = ", job.sums_queries,
      ";\nstatic constexpr int kFirstStages = ", stages[0], ", kSecondStages = ", stages[1]);
  static constexpr std::array kFunctions = {"hopper_split_forward", "hopper_query_gradient", "hopper_key_gradients"};
  launch(job.pass == Pass::KeyGradients ? "attention_by_keys.h" : "attention_by_queries.h",
         kFunctions.at(static_cast<size_t>(job.pass)), variant, flags, blocks);
}

void HopperCall::forward() {
  const Tiling tiling = hopper_forward_tiling(call_);
  if (splits(call_)) return stream({.pass = Pass::Forward, .stream_rows = tiling.stream_rows});
  const Variant variant = call_.variant(Pass::Forward, tiling);
  const int64_t items = prepare(variant);
  require(items <= std::numeric_limits<int32_t>::max() / 2, "attention: ", items, " tiles are too many for a GPU");
  arguments_.work_items = static_cast<int32_t>(items);
  arguments_.resident_blocks = std::min(arguments_.work_items, call_.gpu.properties().processors);
  if (arguments_.resident_blocks < items) {
    arguments_.items_taken = call_.scratch.allocate<int32_t>(1);
    call_.gpu.clear(arguments_.items_taken, sizeof(int32_t), call_.context);
  }
  // A second buffer of queries lets the next block's load early. Keys and values have two each, and results one panel.
  const int bytes = 2 * (kBlockRows * (2 * tiling.head_size + kPanelColumns) +
                         2 * tiling.stream_rows * (tiling.head_size + tiling.value_size));
  const int query_stages = bytes + kBarrierAndNoteBytes <= tiling.shared_bytes ? 2 : 1;
  launch("attention_forward.h", "hopper_attention_forward", variant,
         concat("kMaySplit = false;\nstatic constexpr int kQueryStages = ", query_stages), arguments_.resident_blocks);
}

bool HopperCall::has_one_pass() const { return !splits(call_) && !is_wide(call_); }

void HopperCall::query_gradient() { stream({.pass = Pass::QueryGradient}); }

void HopperCall::key_gradients(bool sums_queries) {
  if (is_wide(call_)) {
    stream({.pass = Pass::KeyGradients, .finds_keys = true});
    return stream({.pass = Pass::KeyGradients, .finds_values = true});
  }
  Job job{.pass = Pass::KeyGradients, .finds_keys = true, .finds_values = true, .sums_queries = sums_queries};
  const TilingRequest request = call_.request(job.pass);
  // Narrow heads leave registers for twice the queries, which halves the waits.
  if (!splits(call_) && std::max(request.head_size, request.value_size) <= 64 && !request.heavy_pairs)
    job.stream_rows = 128;
  if (!sums_queries) return stream(job);

  const Variant plain = helper_variant(job.pass, tiling_of(call_, job.stream_rows));
  call_.lay_out_tiles(plain);
  const int64_t query_tiles = int64_t{call_.arguments.rows.slots} * call_.arguments.query_heads;
  const int64_t count = query_tiles * job.stream_rows * plain.tiling.head_size;
  arguments_.query_sums = call_.scratch.allocate<float>(count);
  call_.gpu.clear(arguments_.query_sums, count * sizeof(float), call_.context);
  stream(job);
  launch("query_sums.h", "hopper_write_query_gradient", plain, "kSumsQueries = true", query_tiles);
}

}  // namespace tilewright::gpu
