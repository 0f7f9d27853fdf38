#include "gpu/rows/launch.h"

#include <bit>

#include "core/error.h"
#include "core/scalar.h"

namespace tilewright::gpu {
namespace {

/// Leaves kernels room to count past the end in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 31;

}  // namespace

tw::RowOperand operand_of(const RowLayout::Operand& operand) {
  static_assert(tw::kRowDimensions == kMaxRank - 1);
  tw::RowOperand result{operand.data, operand.element_step};
  std::ranges::copy(operand.steps, result.steps);
  return result;
}

tw::RowShape shape_of(std::string_view operation, const RowLayout& layout) {
  require(layout.operands[0].dtype != DType::Float64, operation, ": x has dtype float64, which only the CPU supports");
  require(layout.rows <= kMostRows, operation, ": ", layout.rows, " rows are too many for a GPU");
  tw::RowShape shape{layout.width, static_cast<uint32_t>(layout.rows), layout.rank};
  std::ranges::transform(layout.sizes, shape.sizes, [](int64_t size) { return static_cast<uint32_t>(size); });
  return shape;
}

int common_run(int run, int64_t width, std::span<const RowLayout::Operand> operands) {
  int64_t multiples = run | width;
  for (const RowLayout::Operand& operand : operands) {
    if (operand.data == nullptr) continue;
    if (!operand.is_dense()) return 1;
    auto bytes = std::bit_cast<int64_t>(operand.data);
    for (const int64_t step : operand.steps) bytes |= step;
    if (bytes % 16 != 0) multiples |= bytes / size_of(operand.dtype);
  }
  return static_cast<int>(multiples & -multiples);
}

int64_t spread(tw::RowShape& shape, int per_thread) {
  const auto threads = static_cast<uint64_t>(ceil_div(shape.width, per_thread));
  auto lanes = static_cast<int64_t>(std::min<uint64_t>(std::bit_ceil(threads), tw::kRowThreads));
  // Narrower tiles leave fewer threads idle at the end of each row.
  constexpr int64_t kNarrowest = 32;
  while (lanes > kNarrowest && 8 * (round_up(static_cast<int64_t>(threads), lanes) - threads) > threads) lanes /= 2;
  const int64_t tiles = ceil_div(static_cast<int64_t>(threads), lanes);
  shape.lane_bits = std::countr_zero(static_cast<uint64_t>(lanes));
  shape.tiles = static_cast<uint32_t>(tiles);
  return tiles * ceil_div(shape.rows, tw::kRowThreads / lanes);
}

KernelSource RowKernel::source() const {
  std::string entry = concat("tilewright_", function);
  return {concat("#include \"", header, "\"\nnamespace tw {\n", preamble, "struct C {\n", members,
                 "static constexpr int kThreads = ", threads, ";\n};\nTW_KERNEL(", entry, ", ", threads, ", ",
                 resident_blocks, ")(const TW_GRID_CONSTANT ", argument_type, " a) { ", function, "<C>(a); }\n}\n"),
          entry};
}

}  // namespace tilewright::gpu
