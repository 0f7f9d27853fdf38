#include "cpu/matmul/groups.h"

#include <numeric>

#include "core/error.h"
#include "core/scalar.h"

namespace tilewright::cpu {
namespace {

using matmul::Problem;

/// Calls `visit(pair, offset)` for each entry of a list of shape [T, K] or [P].
template <class Visitor>
void for_each_pair(const TensorView& list, const Visitor& visit) {
  const int64_t columns = list.rank == 2 ? list.sizes[1] : 1;
  int32_t pair = 0;
  for (int64_t row = 0; row < list.sizes[0]; ++row) {
    for (int64_t column = 0; column < columns; ++column) visit(pair++, list.offset(row, column));
  }
}

template <class... Parts>
void check_index(bool condition, const Problem& problem, const Parts&... parts) {
  require<std::out_of_range>(condition, problem.operation, ": ", parts...);
}

/// Fills `offsets` [experts + 2] and `order` [pairs].
void sort_pairs(const Problem& problem, std::vector<int32_t>& offsets, int32_t* order) {
  const TensorView& ids = problem.routing.expert_ids;
  const int64_t count = problem.experts;
  std::vector<int16_t> experts(problem.pairs);
  for_each_pair(ids, [&](int32_t pair, int64_t at) {
    const int64_t id =
        ids.dtype == DType::Int64 ? static_cast<int64_t*>(ids.data)[at] : static_cast<int32_t*>(ids.data)[at];
    if (id < -1 || id > count) {
      fail<std::out_of_range>(problem.operation, ": expert_ids holds ", id, ", but there are ", count,
                              " experts, and only -1 and ", count, " mean none");
    }
    experts[pair] = static_cast<int16_t>(id < 0 ? count : id);
    ++offsets[experts[pair] + 1];
  });
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  std::vector<int32_t> next = offsets;
  for (int32_t pair = 0; const int16_t expert : experts) order[next[expert]++] = pair++;
}

}  // namespace

void sort_by_expert(const Problem& problem, int32_t* ends, int32_t* order) {
  std::vector<int32_t> offsets(problem.experts + 2);
  sort_pairs(problem, offsets, order);
  for (int64_t expert = 0; expert < problem.experts; ++expert) ends[expert] = offsets[expert + 1];
}

Groups::Groups(const Problem& problem)
    : top_k_(problem.routing.top_k), offsets_(problem.experts + 2), slots_(problem.pairs), skipped_(problem.pairs) {
  const Routing& routing = problem.routing;
  std::vector<int32_t> order(problem.pairs);
  if (routing.expert_ids) {
    sort_pairs(problem, offsets_, order.data());
  } else {
    adopt(problem, order.data());
  }
  if (routing.token_ids) find_tokens(problem);
  std::vector<double> weights(routing.weights ? problem.pairs : 0);
  if (routing.weights)
    for_each_pair(routing.weights, [&](int32_t pair, int64_t at) { weights[pair] = read_float(routing.weights, at); });
  for (int position = 0; position < problem.pairs; ++position) {
    const int32_t pair = order[position];
    const int64_t token = routing.token_ids ? read_int(routing.token_ids, routing.token_ids.offset(pair))
                                            : pair / static_cast<int32_t>(top_k_);
    slots_[position] = {pair, static_cast<int32_t>(token), routing.weights ? weights[pair] : 1};
    if (position >= begin(problem.experts)) skipped_[pair] = true;
  }
}

void Groups::adopt(const Problem& problem, int32_t* pairs) {
  const TensorView& ends = problem.routing.ends;
  const TensorView& order = problem.routing.order;
  for (int64_t expert = 0; expert < problem.experts; ++expert) {
    const int64_t end = ends ? read_int(ends, ends.offset(expert)) : problem.pairs;
    check_index(end >= offsets_[expert] && end <= problem.pairs, problem, "ends must not decrease, nor leave 0 to ",
                problem.pairs, ", but entry ", expert, " is ", end);
    offsets_[expert + 1] = static_cast<int32_t>(end);
  }
  offsets_.back() = static_cast<int32_t>(problem.pairs);
  std::vector<bool> seen(problem.pairs);
  for (int64_t position = 0; position < problem.pairs; ++position) {
    const int64_t pair = order ? read_int(order, order.offset(position)) : position;
    check_index(pair >= 0 && pair < problem.pairs && !seen[pair], problem, "order must hold each of ", problem.pairs,
                " pairs once, but entry ", position, " is ", pair);
    seen[pair] = true;
    pairs[position] = static_cast<int32_t>(pair);
  }
}

void Groups::find_tokens(const Problem& problem) {
  const TensorView& ids = problem.routing.token_ids;
  first_pairs_.resize(problem.tokens + 1);
  int64_t previous = 0;
  for (int64_t pair = 0; pair < problem.pairs; ++pair) {
    const int64_t token = read_int(ids, ids.offset(pair));
    check_index(token >= previous && token < problem.tokens, problem, "token_ids must ascend through the ",
                problem.tokens, " rows of x, but entry ", pair, " is ", token);
    ++first_pairs_[token + 1];
    previous = token;
  }
  std::partial_sum(first_pairs_.begin(), first_pairs_.end(), first_pairs_.begin());
}

}  // namespace tilewright::cpu
