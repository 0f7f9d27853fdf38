// Builds functions from C++ lambdas.
#include "expr/definition.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "expr/gate.h"
#include "expr/graph.h"

namespace tilewright {
namespace expr {

Definition::Definition(Program program, Signature signature)
    : program_(std::move(program)), signature_(std::move(signature)) {
  std::ranges::copy_if(program_.nodes, std::back_inserter(double_nodes_),
                       [](const Node& node) { return node.type == Type::Double; });
}

std::shared_ptr<const Definition> define(Graph& graph, Expr result, Signature signature, Role role) {
  require(role != Role::Mask || result.type() == Type::Bool, "mask must give a bool; use a comparison");
  Program program = graph.finish(std::array{role == Role::Mask ? result : to_float(result)});
  require(role != Role::Mask || !program.reads(Input::Score), "mask cannot read the score");
  signature.is_gate = role == Role::Gate;
  const auto is_index = [](const Node& node) { return node.op == Op::Input && node.type == Type::Int; };
  require(!signature.is_gate ||
              (signature.captures.empty() && signature.ints == 0 && std::ranges::none_of(program.nodes, is_index)),
          "gate can read only its inputs and floats, not tensors, integers or lengths");
  // An operation that users write is a few primitives.
  constexpr size_t kMaxPrimitives = 4 * kMaxOperations;
  require(program.nodes.size() <= kMaxPrimitives, name_of(role), " is too large: its operations expand to ",
          program.nodes.size(), " primitives, and the limit is ", kMaxPrimitives);
  return std::make_shared<const Definition>(std::move(program), std::move(signature));
}

}  // namespace expr
namespace {

using expr::Input;

/// The function whose body is running on this thread.
class Builder {
 public:
  Builder() : outer_(std::exchange(current_, this)) {}
  ~Builder() { current_ = outer_; }
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  static Builder& current(std::string_view caller) {
    if (current_ == nullptr) fail(caller, " works only inside the body given to make_mask or make_score");
    return *current_;
  }

  Expr input(Input input) { return graph_.input(input); }

  Expr load(const TensorView& tensor, std::span<const Expr> indices) {
    require(tensor && std::cmp_equal(tensor.rank, indices.size()), "load: the tensor has ", tensor.rank,
            " dimensions, but ", indices.size(), " indices were given");
    std::vector<TensorView>& captures = parameters_.captures;
    const auto found = std::find_if(captures.begin(), captures.end(), [&](const TensorView& known) {
      return known.data == tensor.data && known.dtype == tensor.dtype && known.rank == tensor.rank &&
             known.sizes == tensor.sizes && known.strides == tensor.strides;
    });
    const auto slot = static_cast<int>(found - captures.begin());
    if (found == captures.end()) {
      captures.push_back(tensor);
      signature_.captures.push_back({expr::type_of(tensor.dtype), tensor.rank});
    }
    const expr::Type type = tensor.dtype == DType::Float64 ? expr::Type::Double : expr::type_of(tensor.dtype);
    return graph_.load(slot, type, indices);
  }

  Function finish(Expr result, expr::Role role) { return {define(graph_, result, signature_, role), parameters_}; }

 private:
  static inline thread_local Builder* current_ = nullptr;
  Builder* outer_;
  expr::Graph graph_;
  expr::Signature signature_;
  Parameters parameters_;
};

}  // namespace

Function make_mask(const std::function<Expr(Expr, Expr, Expr, Expr)>& body) {
  Builder in;
  const Expr result =
      body(in.input(Input::Batch), in.input(Input::Head), in.input(Input::Row), in.input(Input::Column));
  return in.finish(result, expr::Role::Mask);
}

Function make_score(const std::function<Expr(Expr, Expr, Expr, Expr, Expr)>& body) {
  Builder in;
  const Expr result = body(in.input(Input::Score), in.input(Input::Batch), in.input(Input::Head), in.input(Input::Row),
                           in.input(Input::Column));
  return in.finish(result, expr::Role::Score);
}

Function make_gate(const std::function<Expr(Expr, Expr)>& body) {
  Builder in;
  const Expr result = body(in.input(expr::kGateInput), in.input(expr::kUpInput));
  return in.finish(result, expr::Role::Gate);
}

Function make_activation(const std::function<Expr(Expr)>& body) {
  return make_gate([&](Expr x, Expr) { return body(x); });
}

Expr query_length() { return Builder::current("query_length").input(Input::QueryLength); }
Expr key_length() { return Builder::current("key_length").input(Input::KeyLength); }

Expr load(const TensorView& tensor, std::initializer_list<Expr> indices) {
  return Builder::current("load").load(tensor, indices);
}

}  // namespace tilewright
