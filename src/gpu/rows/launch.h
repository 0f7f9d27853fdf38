// What the launches of the rows kernels share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "core/row_layout.h"
#include "gpu/gate_source.h"
#include "gpu/kernels/rows/arguments.h"
#include "gpu/runtime/device.h"

namespace tilewright::gpu {

tw::RowOperand operand_of(const RowLayout::Operand& operand);

/// Throws for a dtype, or a number of rows, that the kernels do not take.
tw::RowShape shape_of(std::string_view operation, const RowLayout& layout);

template <int Count>
tw::RowSet<Count> set_of(std::string_view operation, const RowLayout& layout) {
  tw::RowSet<Count> set{shape_of(operation, layout)};
  std::transform(layout.operands.begin(), layout.operands.begin() + Count, set.operands, operand_of);
  return set;
}

/// The most elements that one access can move.
constexpr int longest_run(DType dtype) { return 16 / size_of(dtype); }

/// The longest run, up to `run`, in which rows of `width` elements of all these operands can move.
int common_run(int run, int64_t width, std::span<const RowLayout::Operand> operands);

/// Spreads each row over threads that take `per_thread` elements. Returns the number of blocks.
int64_t spread(tw::RowShape& shape, int per_thread);

/// The kernel `function<C>(argument)` of a header.
struct RowKernel {
  std::string_view header;
  std::string_view function;
  std::string_view argument_type;
  std::string members;  ///< Of the struct C.
  std::string_view preamble;
  int threads = tw::kRowThreads;
  int resident_blocks = 1;  ///< How many must fit on one processor.
  int shared_bytes = 0;

  [[nodiscard]] KernelSource source() const;

  template <class Argument>
  void launch(Gpu& gpu, int64_t blocks, const Argument& argument, const Context& context) const {
    gpu.launch(gpu.kernel(source()), {blocks, threads, shared_bytes, &argument, sizeof(argument)}, context);
  }
};

}  // namespace tilewright::gpu
