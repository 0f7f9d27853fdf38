// The kernels, written once and included in each instruction set's namespace. Each header builds on those before it.
#pragma once

// clang-format off
#include "cpu/simd/math.h"
#include "cpu/simd/limits.h"
#include "cpu/simd/random.h"
#include "cpu/interpreter/grid.h"
#include "cpu/interpreter/gather.h"
#include "cpu/interpreter/execute.h"
#include "cpu/matmul/multiply.h"
#include "cpu/matmul/pack.h"
#include "cpu/attention/kernels/dropout.h"
#include "cpu/attention/kernels/panel_scores.h"
#include "cpu/attention/kernels/prefill.h"
#include "cpu/attention/kernels/row_products.h"
#include "cpu/attention/kernels/decode.h"
#include "cpu/attention/kernels/key_gradients.h"
#include "cpu/attention/kernels/backward.h"
// clang-format on

inline void attention_forward(ForwardJob& job) {
  Arena arena;
  std::optional<Prefill> prefill;
  std::optional<Decode> decode;
  TaskQueue::Claim claim;
  while (const std::optional<ForwardTask> task = job.next(claim)) {
    if (task->block->few_rows) {
      (decode ? *decode : decode.emplace(job, arena)).run(*task);
    } else {
      (prefill ? *prefill : prefill.emplace(job, arena)).run(*task);
    }
    job.complete(*task);
  }
}

inline void attention_backward(BackwardJob& job) {
  Arena arena;
  Backward backward(job, arena);
  TaskQueue::Claim claim;
  while (const std::optional<int64_t> block = job.next(claim)) backward.run(*block);
}

constexpr Kernels kKernels = {
    .name = kName,
    .interpreter = {kPanelLanes, sizeof(Real), execute},
    .few_rows = std::min(kPanelLanes, std::max(12, kLanes)),
    .attention_forward = attention_forward,
    .attention_backward = attention_backward,
    .spin_multipliers = spin_multipliers,
    .read_memory = read_memory,
};

template <class Table>
const Table& table();

template <>
const Kernels& table<Kernels>() {  // NOLINT(misc-definitions-in-headers): included once per namespace
  return kKernels;
}
