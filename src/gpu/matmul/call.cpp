#include "gpu/matmul/call.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/scalar.h"
#include "expr/emit.h"
#include "gpu/attention/call.h"
#include "gpu/runtime/precision.h"

namespace tilewright::gpu {
namespace {

/// Each block of the sort adds up the counts of all chunks, so there are few.
constexpr int64_t kMostChunks = 128, kFewestChunkPairs = 1024;

/// A dimension of size 1 has step 0, so that it never spoils an alignment.
int64_t step_of(const TensorView& view, int dimension) {
  return view.sizes[dimension] > 1 ? view.strides[dimension] * size_of(view.dtype) : 0;
}

tw::ListType list_type(DType dtype) {
  switch (dtype) {
    case DType::Int32: return tw::kInt32;
    case DType::Int64: return tw::kInt64;
    case DType::Float16: return tw::kFloat16;
    case DType::BFloat16: return tw::kBFloat16;
    default: return tw::kFloat32;
  }
}

}  // namespace

tw::List list_of(const TensorView& list) {
  if (!list) return {};
  const int64_t columns = list.rank == 2 ? std::max<int64_t>(list.sizes[1], 1) : 1;
  return {list.data, list.strides[0], list.strides[1], static_cast<int32_t>(columns), list_type(list.dtype)};
}

tw::Matrix matrix_of(const matmul::Matrix& matrix) {
  if (!matrix) return {};
  return {static_cast<char*>(matrix.view.data), step_of(matrix.view, 0), static_cast<int32_t>(matrix.width()),
          static_cast<tw::RowOrder>(matrix.order)};
}

tw::WeightMatrices matrices_of(const Weights& weights) {
  return {static_cast<char*>(weights.values.data), step_of(weights.values, 0),
          step_of(weights.values, weights.along_depth() ? 1 : 2), static_cast<int32_t>(weights.columns()),
          static_cast<int32_t>(weights.depth())};
}

bool are_aligned(std::initializer_list<tw::Matrix> matrices) {
  return std::ranges::all_of(matrices, [](const tw::Matrix& matrix) {
    return (std::bit_cast<int64_t>(matrix.data) | matrix.row_step) % 16 == 0 && matrix.width % tw::kRunLength == 0;
  });
}

bool is_aligned(const Weights& weights) {
  const tw::WeightMatrices w = matrices_of(weights);
  return are_aligned({{w.data, w.expert_step | w.step, w.columns | w.depth}}) &&
         (!weights.is_quantized() || weights.values.sizes[2] % 16 == 0);
}

bool moves_runs(const matmul::Product& product) {
  return is_aligned(product.weights) &&
         are_aligned({matrix_of(product.input), matrix_of({product.bias}), matrix_of(product.before_gate),
                      matrix_of(product.out), matrix_of(product.gated)});
}

bool moves_runs(const tw::OuterProductArguments& a) {
  return are_aligned({a.left, a.right, {a.out.data, a.out.expert_step | a.out.step}});
}

bool has_input_codes(const matmul::Product& product) { return size_of(product.input.view.dtype) == 1; }

Weights input_codes(const matmul::Product& product) {
  const TensorView& x = product.input.view;
  return {TensorView(x.data, x.dtype, {1, x.sizes[0], x.sizes[1]}, x.device), product.input_quantization};
}

bool scales_whole_steps(const Weights& codes, int64_t step) {
  const int64_t group = codes.group();
  return !codes.quantization.offsets && (!codes.quantization.scales || group >= codes.depth() ||
                                         (group >= step && std::has_single_bit<uint64_t>(group)));
}

std::string code_members(const matmul::Product& product) {
  const auto shift = [](const Weights& codes) { return codes.quantization.scales ? codes.group_shift() : 30; };
  std::string members =
      concat(code_types(product.weights), "static constexpr int kGroupShift = ", shift(product.weights), ";\n");
  if (!has_input_codes(product)) return members;
  const Weights input = input_codes(product);
  return concat(members, "struct Input {\n", code_types(input),
                "};\nstatic constexpr int kInputGroupShift = ", shift(input), ";\n");
}

void launch_kernel(Gpu& gpu, const KernelName& name, std::string_view declarations, const Launch& launch,
                   const Context& context) {
  if (launch.blocks == 0) return;
  const KernelSource source =
      kernel_source(name.header, declarations, name.function, launch.threads, name.argument_type);
  gpu.launch(gpu.kernel(source), launch, context);
}

MatmulCall::MatmulCall(Gpu& device, const matmul::Problem& checked, const Context& caller)
    : gpu(device),
      problem(checked),
      context(caller),
      scratch(device, caller),
      groups{.ids = list_of(checked.routing.expert_ids),
             .token_ids = list_of(checked.routing.token_ids),
             .weights = list_of(checked.routing.weights),
             .ends = list_of(checked.routing.ends),
             .order = list_of(checked.routing.order),
             .faults = device.fault_words(),
             .pairs = static_cast<int32_t>(checked.pairs),
             .tokens = static_cast<int32_t>(checked.tokens),
             .experts = static_cast<int32_t>(checked.experts),
             .top_k = static_cast<int32_t>(checked.routing.top_k)} {
  require(problem.dtype != DType::Float64, problem.operation, ": x has dtype float64, which only the CPU supports");
  require(problem.routing.weights.dtype != DType::Float64, problem.operation,
          ": expert_weights has dtype float64, which only the CPU supports");
}

void MatmulCall::sort() {
  if (groups.offsets != nullptr) return;
  groups.offsets = scratch.allocate<int32_t>(problem.experts + 1);
  groups.slots = scratch.allocate<tw::Slot>(problem.pairs);
  if (problem.routing.expert_ids) return sort_into(nullptr, nullptr);
  adopt();
}

void MatmulCall::sort_into(int32_t* ends, int32_t* order) {
  const int64_t chunk = round_up(std::max(kFewestChunkPairs, ceil_div(problem.pairs, kMostChunks)), tw::kSortThreads);
  const int64_t chunks = std::max<int64_t>(1, ceil_div(problem.pairs, chunk));
  const int64_t buckets = problem.experts + 1;
  const tw::SortArguments a{groups,
                            scratch.allocate<int32_t>(chunks > 1 ? chunks * buckets : 0),
                            ends,
                            order,
                            static_cast<int32_t>(chunk),
                            static_cast<int32_t>(chunks)};
  const auto run = [&](std::string_view function) {
    launch({"matmul/sort.h", function, "SortArguments"}, "struct C;\n", chunks, tw::kSortThreads,
           static_cast<int>(2 * buckets * sizeof(int32_t)), a);
  };
  if (chunks > 1) run("count_pairs");
  run("place_pairs");
}

void MatmulCall::adopt() {
  if (problem.routing.ends) groups.codes = scratch.allocate<int32_t>(problem.pairs);
  if (problem.routing.order && problem.pairs > 0) gpu.clear(groups.codes, problem.pairs * sizeof(int32_t), context);
  launch({"matmul/sort.h", "adopt_pairs", "SortArguments"}, "struct C;\n",
         std::max<int64_t>(1, ceil_div(problem.pairs, tw::kSortThreads)), tw::kSortThreads, 0,
         tw::SortArguments{groups});
}

tw::Grouping MatmulCall::grouping(bool few_rows) const {
  if (!problem.routing.expert_ids) return problem.routing.ends ? tw::kFromSort : tw::kOneGroup;
  return few_rows && problem.pairs <= tw::kMostUnsortedPairs ? tw::kFromIds : tw::kFromSort;
}

int64_t MatmulCall::row_tiles(tw::Grouping grouping, int rows) const {
  return grouping == tw::kFromIds ? problem.pairs : most_row_tiles(rows);
}

int64_t MatmulCall::most_row_tiles(int rows) const {
  const int64_t busy = std::min(problem.experts, problem.pairs);
  return busy + (problem.pairs - busy) / rows;
}

void MatmulCall::prepare(const matmul::Product& product, tw::Grouping grouping, int strip_columns,
                         tw::ProductArguments& a) {
  if (grouping == tw::kFromSort) sort();
  a.groups = groups;
  if (!product.routing_gradient) return;
  a.parts = static_cast<int32_t>(ceil_div(a.columns, strip_columns));
  a.dots = scratch.allocate<float>(problem.pairs * a.parts);
}

std::string MatmulCall::declarations(const matmul::Product& product, tw::Grouping grouping,
                                     std::string_view members) const {
  const bool approximate = problem.dtype == DType::BFloat16;
  return concat(product.gate != nullptr ? std::string_view(gate_source(*product.gate, approximate)) : "struct Gate;\n",
                "struct C {\nusing Gate = tw::Gate;\n", types(moves_runs(product)), members,
                "static constexpr bool kAlongDepth = ", product.weights.along_depth(),
                ";\nstatic constexpr auto kEpilogue = Epilogue(", static_cast<int>(product.epilogue),
                ");\nstatic constexpr auto kLayout = GateLayout(", static_cast<int>(product.halves),
                ");\nstatic constexpr auto kGrouping = Grouping(", static_cast<int>(grouping), ");\n};\n");
}

std::string MatmulCall::types(bool aligned) const {
  const MatmulOptions& options = problem.options;
  const bool tf32 = problem.dtype == DType::Float32 && choose_precision(options.framework_precision, options.precision,
                                                                        gpu.properties()) == Precision::Tf32;
  return concat("using Element = ", expr::device_type_name(problem.dtype),
                ";\nusing Operand = ", tf32 ? "Tf32" : "Element", ";\nstatic constexpr bool kAligned = ", aligned,
                ";\n");
}

}  // namespace tilewright::gpu
