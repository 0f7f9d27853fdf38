// When and how the Hopper kernels take a call.
#pragma once

#include <optional>
#include <string_view>

#include "gpu/attention/call.h"

namespace tilewright::gpu {

/// Why the Hopper kernels cannot take the call, or nothing if they can.
std::optional<std::string_view> hopper_obstacle(const AttentionCall& call, const TensorView& grad_out = {});

Tiling hopper_forward_tiling(const AttentionCall& call);

/// Launches Hopper's kernels for one call.
///
/// For fp32 it first splits the operands, and leaves flags in the call's `irregular`. Hopper's kernels skip the heads
/// that are flagged, and the portable kernels, which must follow, skip all others.
class HopperCall {
 public:
  explicit HopperCall(AttentionCall& call, const TensorView& grad_out = {});

  void forward();
  /// Whether `key_gradients` can find the queries' gradient too.
  [[nodiscard]] bool has_one_pass() const;
  void query_gradient();
  /// With `sums_queries`, the queries' gradient too, whose bits then vary.
  void key_gradients(bool sums_queries);

 private:
  struct Job;

  void split_operands();
  /// Fills the arguments, and returns the number of blocks.
  int64_t prepare(const Variant& variant);
  void launch(std::string_view header, std::string_view function, const Variant& variant, std::string_view flags,
              int64_t blocks) const;
  void stream(const Job& job);

  AttentionCall& call_;
  TensorView query_, key_, value_, grad_out_;
  tw::HopperArguments arguments_{};
};

}  // namespace tilewright::gpu
