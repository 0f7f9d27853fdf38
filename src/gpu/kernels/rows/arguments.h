// What the rows kernels are told. The host includes this file too, after gate_words.h.
#pragma once

namespace tw {

inline constexpr int kRowDimensions = 7;
inline constexpr int kRowThreads = 256;
/// The kernel that finishes a weight's gradient gives this many columns to a block.
inline constexpr int kFinishedColumns = 8;

/// Steps are in bytes. One that was left out has no data.
struct RowOperand {
  char* data;
  int64_t element_step;
  int64_t steps[kRowDimensions];
};

struct RowShape {
  int64_t width;
  uint32_t rows;
  int32_t rank;
  uint32_t sizes[kRowDimensions];  ///< From the innermost out.
  int32_t lane_bits;               ///< A row's share of a block is 2 to this power threads.
  uint32_t tiles;                  ///< How many blocks lie along a row.
};

/// The operands are in the order of the host's job.
template <int Count>
struct RowSet {
  RowShape shape;
  RowOperand operands[Count];
};

struct GatedArguments {
  enum Operand : uint8_t { kOut, kInput, kUp, kGradOut, kGradUp, kOperands };
  RowSet<kOperands> rows;
  GateWords words;
};

struct NormArguments {
  enum Operand : uint8_t { kOut, kInput, kResidual, kSum, kInverseRms, kGradOut, kOperands };
  RowSet<kOperands> rows;
  RowOperand weight;
  float eps;
  float offset;       ///< Added to the weight.
  uint32_t parts;     ///< The backward pass deals the rows out to this many groups of threads.
  float* part_sums;   ///< [parts, width] of the weight's gradient
  void* grad_weight;  ///< Their total.
};

struct RotaryArguments {
  enum Operand : uint8_t {
    kOutFirst,
    kOutSecond,
    kFirst,
    kSecond,
    kCos,
    kSin,
    kSecondCos,
    kSecondSin,
    kOutRest,
    kRest,
    kOperands
  };
  RowSet<kOperands> query, key;
  int64_t query_rest, key_rest;
  uint32_t query_blocks;
  float sign;
};

}  // namespace tw
