#pragma once

#include <span>
#include <string>
#include <utility>

#include "core/error.h"
#include "expr/decode.h"
#include "torch/tensor.h"

namespace tilewright::binding {

/// Deals an operator's parameter lists out to its functions, in order.
class FunctionReader {
 public:
  FunctionReader(std::string_view operation, std::span<const Tensor> captures, std::span<const int64_t> ints,
                 std::span<const double> floats)
      : operation_(operation), captures_(captures), ints_(ints), floats_(floats) {}

  Function read(const std::string& text, expr::Role role) {
    if (text.empty()) return {};
    Function function{expr::decode(text, role), {}};
    const expr::Signature& signature = function.definition->signature();
    for (const Tensor& capture : next(captures_, signature.captures.size())) {
      function.parameters.captures.push_back(
          capture.view(operation_, role == expr::Role::Mask ? "a capture of mask" : "a capture of score"));
    }
    const auto ints = next(ints_, signature.ints);
    const auto floats = next(floats_, signature.floats);
    function.parameters.ints.assign(ints.begin(), ints.end());
    function.parameters.floats.assign(floats.begin(), floats.end());
    return function;
  }

  /// Throws if any parameter is left over.
  void finish() const {
    require(captures_.empty() && ints_.empty() && floats_.empty(), operation_,
            ": more captures, ints or floats were given than mask and score need");
  }

 private:
  template <class T>
  std::span<const T> next(std::span<const T>& rest, size_t count) const {
    require(count <= rest.size(), operation_, ": mask and score need more captures, ints or floats than were given");
    return std::exchange(rest, rest.subspan(count)).first(count);
  }

  std::string_view operation_;
  std::span<const Tensor> captures_;
  std::span<const int64_t> ints_;
  std::span<const double> floats_;
};

}  // namespace tilewright::binding
