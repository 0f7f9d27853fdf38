// Choosing experts for tokens, and sorting the choices. A bad argument throws std::invalid_argument.
//
// A pair is one token's choice of one expert. Pairs are numbered token by token.
#pragma once

#include <cstdint>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

inline constexpr int64_t kMaxExperts = 4096;
/// Also the limit on tokens, and on each size of an expert's matrix.
inline constexpr int64_t kMaxPairs = int64_t{1} << 30;

enum class Scoring : uint8_t { Softmax, Sigmoid };

struct Router {
  TensorView logits;  ///< [T, E]
  Scoring scoring = Scoring::Softmax;
  bool renormalize = false;  ///< Makes a token's weights add up to 1.
  double scale = 1;          ///< Multiplies them after that.
  TensorView bias;           ///< [E], optional. It is added to the scores for the choice, but not for the weights.
  /// Experts form equal runs, and are chosen only from the best `top_groups` of them. A run's score is its best
  /// expert's, or with a bias the sum of its best two.
  int64_t groups = 1;
  int64_t top_groups = 1;
};

/// Fills `ids` (int32 or int64) and `weights` (float32, or float64 for float64 logits), both contiguous [T, K], with
/// the best expert first. NaN ranks highest, and of equal scores the lower id does.
void route(const Router& router, const TensorView& ids, const TensorView& weights, const Context& context = {});

/// Which expert each pair goes to: either `expert_ids`, or `ends`, or neither for a single expert that takes all.
///
/// An index out of range throws std::out_of_range on the CPU. A GPU never follows one: the rows concerned become NaN,
/// and a later call throws.
struct Routing {
  TensorView expert_ids;  ///< [T, K] or [P]. An id of -1 or E skips its pair.
  TensorView token_ids;   ///< [P], ascending; for tokens with different numbers of experts
  TensorView ends;        ///< [E]: where each expert's pairs end, in sorted order. Pairs after the last are skipped.
  TensorView order;       ///< [P]: the pair at each sorted position; by default, pairs are sorted already
  int64_t top_k = 1;      ///< Pairs per token, unless the shape of `expert_ids` or `token_ids` say so
  TensorView weights;     ///< A factor per pair, [T, K] or [P] in any float dtype; optional
};

/// A stable sort of the pairs, with skipped ones last. Fills contiguous int32 `ends` [E] and `order` [P].
void sort_by_expert(const TensorView& expert_ids, const TensorView& ends, const TensorView& order,
                    const Context& context = {});

}  // namespace tilewright
