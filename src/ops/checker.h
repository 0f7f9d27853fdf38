#pragma once

#include <span>
#include <string_view>

#include "core/error.h"
#include "expr/definition.h"

namespace tilewright::ops {

/// Checks one operation's arguments. Errors name the operation and the argument.
class Checker {
 public:
  /// Every tensor must be on the device of the argument named `leader`.
  Checker(std::string_view operation, std::string_view leader, Device device)
      : operation_(operation), leader_(leader), device_(device) {}

  template <class... Parts>
  void that(bool condition, const Parts&... parts) const {
    require(condition, operation_, ": ", parts...);
  }

  /// Present, on the right device, and of this rank.
  void tensor(std::string_view name, const TensorView& view, int rank) const;
  void shape(std::string_view name, const TensorView& view, std::span<const int64_t> expected) const;
  void dtype(std::string_view name, const TensorView& view, DType expected) const;
  void like(std::string_view name, const TensorView& view, std::span<const int64_t> expected, DType type) const;
  /// int32 or int64.
  void indices(std::string_view name, const TensorView& view, int rank) const;
  /// A tensor that kernels write by rows: consecutive elements, and no dimension that repeats them.
  void writable(std::string_view name, const TensorView& view, bool by_rows) const;
  void function(const Function& function, expr::Role role) const;

 private:
  std::string_view operation_;
  std::string_view leader_;
  Device device_;
};

}  // namespace tilewright::ops
