// Writes programs as C++ for the GPU compilers. Only structure reaches the text; values are read from `words`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "expr/program.h"

namespace tilewright::expr {

/// The device code's name for a dtype.
std::string_view device_type_name(DType dtype);

/// What the text depends on besides the program.
struct EmitOptions {
  const Parameters& parameters;  ///< Only the counts, and the captures' ranks, dtypes and devices.
  Device device;                 ///< A 0-d capture that lies elsewhere is passed by value.
  bool wide = true;              ///< Integers are int64, not int32.
  bool approximate = false;      ///< tanh and exp may be the hardware's approximations.
  /// The programs that give the terms, where some may be int64 although the rest are not.
  const Program* rows = nullptr;
  const Program* columns = nullptr;
};

/// Whether a node has 64 bits. Unless all integers do, only the elements of int64 captures do, and they are only
/// compared.
bool is_wide(const Node& node, const EmitOptions& options);

/// A static member function `name(inputs, words, row terms, column terms, outputs)` of a lowered program.
/// It calls what gpu/kernels/expression.h provides.
std::string emit(const Program& program, std::string_view name, const EmitOptions& options);

/// The `words` that emitted functions read. An empty capture gets the address `readable`.
std::vector<int64_t> parameter_words(const Function& function, Device device, const void* readable);

}  // namespace tilewright::expr
