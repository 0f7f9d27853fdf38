#pragma once

#include <initializer_list>
#include <string_view>

#include "ops/checker.h"

namespace tilewright::ops {

struct Named {
  std::string_view name;
  const TensorView& view;
};

/// The checks that the operations on rows share.
class RowChecker : public Checker {
 public:
  /// Checks the leading input itself.
  RowChecker(std::string_view operation, Named leader, int least_rank);

  /// On the leader's device, and of a dtype that kernels compute in.
  void floats(Named tensor) const;
  /// Of the leader's shape and dtype.
  void alike(Named tensor) const { like(tensor.name, tensor.view, leader_.shape(), leader_.dtype); }
  /// Each output is writable, and apart from the other outputs and from `apart`. It may coincide with one of
  /// `in_place`, but not overlap it otherwise. Absent tensors are skipped.
  void outputs(std::initializer_list<Named> written, std::initializer_list<Named> in_place,
               std::initializer_list<Named> apart = {}) const;

 private:
  const TensorView& leader_;
};

}  // namespace tilewright::ops
