// What Hopper's products are told. The host includes this file too, after matmul/arguments.h and tensor_map.h.
#pragma once

namespace tw {

inline constexpr int kMatmulRows = 128;

/// An operand whose rows are gathered has no map.
template <class Arguments>
struct MappedArguments {
  TensorMapWords left, right;
  Arguments a;
  CodeScales input_format;  ///< Of FP8 rows
  int32_t tiles;
  int32_t resident_blocks;
};

}  // namespace tw
