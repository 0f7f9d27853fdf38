// One attention call on a GPU: the kernels' arguments, and their source.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "gpu/attention/device_function.h"
#include "gpu/attention/tiling.h"
#include "gpu/kernels/tensor_map.h"
#include "gpu/runtime/device.h"
#include "tilewright/attention.h"
// After the types that it uses.
#include "gpu/kernels/attention/arguments.h"

namespace tilewright::gpu {

/// Steps of dimensions of size 1 become 0, so that they never spoil an alignment.
tw::RowTensor rows_of(const TensorView& tensor);
tw::IndexTensor indices_of(const TensorView& list);
/// Whether kernels can move its rows in aligned chunks of 16 bytes.
bool is_aligned(const TensorView& tensor);

/// What selects one kernel's code, besides the call's dtypes and functions.
struct Variant {
  Pass pass;
  Tiling tiling;
  const FunctionSource* mask;
  const FunctionSource* score;
  const FunctionSource* captures;
};

class AttentionCall {
 public:
  AttentionCall(Gpu& device, const AttentionInputs& inputs, const Context& context);

  [[nodiscard]] TilingRequest request(Pass pass) const;
  [[nodiscard]] Variant variant(Pass pass, const Tiling& tiling, std::span<const int> wanted_captures = {}) const;
  [[nodiscard]] bool uses_tf32() const;
  [[nodiscard]] bool shares_keys() const { return arguments.key_batches == 1 && !in.key_offsets; }
  /// In fixed point, whose sums do not depend on their order. Some of Intel's cards have no fp64.
  [[nodiscard]] bool sums_captures_exactly() const {
    return in.deterministic || gpu.properties().dialect == Dialect::Intel;
  }
  /// The kernels' kFusedScale.
  [[nodiscard]] bool fuses_scale() const { return size_of(in.query.dtype) == 2 && !score_; }
  [[nodiscard]] int64_t query_rows() const { return in.query.sizes[0] * in.query.sizes[1] * in.query.sizes[2]; }

  /// Numbers the variant's tiles in `arguments`, and returns how many blocks of its own rows there are.
  int64_t lay_out_tiles(const Variant& variant);
  /// After that, launches what the mask's bounds need, if anything.
  void summarise_mask(const Variant& variant);

  /// The kernel `function`, with a struct C that tells it the call's types, functions and tiles. `flags` are more, as
  /// "kName = value".
  [[nodiscard]] KernelSource source(std::string_view header, std::string_view function, const Variant& variant,
                                    std::string_view flags, std::string_view argument_type = "Arguments") const;

  template <class Argument>
  void launch(const KernelSource& source, int64_t blocks, int threads, int shared_bytes,
              const Argument& argument) const {
    if (blocks > 0)
      gpu.launch(gpu.kernel(source), {blocks, threads, shared_bytes, &argument, sizeof(argument)}, context);
  }
  /// A kernel of attention/helpers.h.
  void launch_helper(std::string_view function, int64_t threads, int extra_shared_bytes = 0) const;

  Gpu& gpu;
  const AttentionInputs& in;
  const Context& context;
  Scratch scratch;
  tw::AttentionArguments arguments{};
  bool aligned_queries;  ///< And whatever else is read by rows of queries.
  bool aligned_results = true;

 private:
  void bind(const Function& function, expr::Role role, std::span<int64_t> words);
  [[nodiscard]] std::string types() const;
  [[nodiscard]] std::string declarations(const Variant& variant, std::string_view flags) const;

  const Function& score_;
  expr::Domain domain_;
};

/// One kernel, `function<C>(argument)`, after `declarations` of namespace tw that define C.
KernelSource kernel_source(std::string_view header, std::string_view declarations, std::string_view function,
                           int threads, std::string_view argument_type = "Arguments");

}  // namespace tilewright::gpu
