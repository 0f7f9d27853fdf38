#include "gpu/attention/capture_sums.h"

#include "core/error.h"
#include "core/scalar.h"
#include "expr/emit.h"

namespace tilewright::gpu {

void allocate_capture_sums(AttentionCall& call, std::span<const TensorView> gradients, std::span<const int> wanted) {
  require(wanted.size() <= tw::kMaxCaptureGradients, "attention: on a GPU, at most ", tw::kMaxCaptureGradients,
          " tensors that score captures can have gradients");
  if (wanted.empty()) return;
  constexpr int64_t kBoundWords = tw::kMaxCaptureGradients * sizeof(int32_t) / sizeof(int64_t);
  int64_t words = kBoundWords;
  for (const int capture : wanted) words += gradients[capture].numel();
  auto* memory = call.scratch.allocate<int64_t>(words);
  call.gpu.clear(memory, words * sizeof(int64_t), call.context);
  call.arguments.capture_bounds = reinterpret_cast<int32_t*>(memory);
  memory += kBoundWords;
  for (size_t n = 0; n < wanted.size(); memory += gradients[wanted[n++]].numel())
    call.arguments.capture_sums[n] = memory;
}

void round_capture_sums(const AttentionCall& call, std::span<const TensorView> gradients, std::span<const int> wanted) {
  const tw::AttentionArguments& a = call.arguments;
  for (size_t n = 0; n < wanted.size(); ++n) {
    const TensorView& gradient = gradients[wanted[n]];
    const tw::RoundingArguments rounding{a.capture_sums[n], gradient.data, gradient.numel(), a.capture_bounds + n,
                                         a.capture_threads_log2};
    const std::string config =
        concat("struct C {\nusing Element = ", expr::device_type_name(gradient.dtype),
               ";\nstatic constexpr bool kFixedPoint = ", call.sums_captures_exactly(), ";\n};\n");
    call.launch(
        kernel_source("attention/capture_sums.h", config, "round_sums", tw::kHelperThreads, "RoundingArguments"),
        ceil_div(rounding.count, tw::kHelperThreads), tw::kHelperThreads, 0, rounding);
  }
}

}  // namespace tilewright::gpu
