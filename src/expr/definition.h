#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <typeindex>
#include <utility>
#include <vector>

#include "core/fork_safety.h"
#include "expr/program.h"

namespace tilewright::expr {

/// The most operations that a function may have.
inline constexpr size_t kMaxOperations = 8192;

constexpr Type type_of(DType dtype) {
  if (dtype == DType::Bool) return Type::Bool;
  return is_floating(dtype) ? Type::Float : Type::Int;
}

/// What a function expects of its Parameters.
struct Signature {
  struct Capture {
    Type type;  ///< As `type_of` gives it for the dtype, so never Double.
    int rank;
  };
  std::vector<Capture> captures;
  size_t ints = 0;
  size_t floats = 0;
  bool is_gate = false;
};

/// The structure of a function, and whatever backends have derived from it.
class Definition {
 public:
  Definition(Program program, Signature signature);

  /// One output.
  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const Signature& signature() const { return signature_; }

  /// The program's nodes of type Double.
  [[nodiscard]] const std::vector<Node>& double_nodes() const { return double_nodes_; }

  /// The T that `make` gave when this key was first asked for. It lives as long as the definition.
  template <class T, class Make>
  const T& derived(std::vector<int> key, const Make& make) const {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const void>& entry = derived_[{typeid(T), std::move(key)}];
    if (!entry) entry = std::make_shared<const T>(make());
    return *static_cast<const T*>(entry.get());
  }

 private:
  Program program_;
  Signature signature_;
  std::vector<Node> double_nodes_;
  mutable ForkSafeMutex mutex_;
  mutable std::map<std::pair<std::type_index, std::vector<int>>, std::shared_ptr<const void>> derived_;
};

enum class Role : uint8_t { Mask, Score, Gate };

constexpr std::string_view name_of(Role role) {
  if (role == Role::Gate) return "gate";
  return role == Role::Mask ? "mask" : "score";
}

/// Finishes a function whose value is `result`, after checking that it suits its role.
std::shared_ptr<const Definition> define(Graph& graph, Expr result, Signature signature, Role role);

}  // namespace tilewright::expr
