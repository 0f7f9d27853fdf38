// The registry of instruction sets.
#pragma once

#include <span>
#include <string_view>

#include "cpu/dispatch.h"
#include "cpu/units/matrix_unit.h"

/// Defines `name::kBuild` from the tables that each engine's kernels/table.h specializes in the namespace `name`.
#define TILEWRIGHT_DEFINE_KERNEL_BUILD(name)                                                                     \
  namespace name {                                                                                               \
  template <class Table>                                                                                         \
  const Table& table();                                                                                          \
  template <>                                                                                                    \
  const Kernels& table();                                                                                        \
  template <>                                                                                                    \
  const MatmulKernels& table();                                                                                  \
  template <>                                                                                                    \
  const QuantKernels& table();                                                                                   \
  template <>                                                                                                    \
  const RowKernels& table();                                                                                     \
  constexpr KernelBuild kBuild = {table<Kernels>, table<MatmulKernels>, table<QuantKernels>, table<RowKernels>}; \
  }

namespace tilewright::cpu {

struct InstructionSet {
  std::string_view name;
  /// Called only for the sets that might be used, since it may request a permission and run a self-test.
  bool (*is_supported)();
  const KernelBuild* general;
  const KernelBuild* bfloat16;
  const MatrixUnit* unit = nullptr;
  bool has_smmla = false;
};

/// Makes `sets` selectable by name, after the built-in ones. Call it once, during static initialization.
void register_instruction_sets(std::span<const InstructionSet> sets) noexcept;

}  // namespace tilewright::cpu
