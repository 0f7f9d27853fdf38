// A mask or score change as a struct of device functions.
#pragma once

#include <span>
#include <string>

#include "expr/definition.h"
#include "expr/lower.h"

namespace tilewright::gpu {

/// Depends only on structure, so the function's definition keeps it.
struct FunctionSource {
  std::string body = "NoFunction {};\n";  ///< What follows "struct Name : ".
  bool summarised = false;                ///< Its bounds need the kernel that summarises its terms.
  int row_terms = 0;
  int column_terms = 0;
  bool rows_use_head = false;
  bool columns_use_head = false;
};

inline const FunctionSource kNoFunction;  // NOLINT(bugprone-throwing-static-initialization)

struct FunctionSetting {
  expr::Role role;
  expr::Purpose purpose;  ///< CheckedValue becomes Value where no fault is possible.
  expr::Heads heads;
  Device device;
  bool approximate;
  std::span<const int> wanted_captures;
};

/// Also for a function that is none.
const FunctionSource& source_of(const Function& function, FunctionSetting setting, const expr::Domain& domain);

}  // namespace tilewright::gpu
