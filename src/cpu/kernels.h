// What one instruction set provides for attention and for the expression language.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cpu/dispatch.h"
#include "cpu/interpreter/machine.h"

namespace tilewright::cpu {

class ForwardJob;
class BackwardJob;

struct Kernels {
  std::string_view name;
  Interpreter interpreter;
  /// Up to this many rows per key head, the decoding kernel is faster than the one with queries along the lanes.
  int few_rows;
  /// Each works on a job's tasks until none is left.
  void (*attention_forward)(ForwardJob& job);
  void (*attention_backward)(BackwardJob& job);
  /// Runs independent multiply-adds on registers, and returns how many operations that made.
  double (*spin_multipliers)(int64_t rounds);
  uint32_t (*read_memory)(const char* data, size_t bytes);
};

/// For queries of this dtype, with the instruction set in use.
inline const Kernels& kernels_for(DType dtype) { return table_for<Kernels>(dtype); }

}  // namespace tilewright::cpu
