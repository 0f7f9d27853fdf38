// Runs a program over a grid of rows and lanes, one instruction over the whole grid at a time.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/memory.h"
#include "expr/program.h"

namespace tilewright::cpu {

/// A program with a register for each node.
struct Routine {
  expr::Program program;
  std::vector<int> registers;
  std::vector<bool> is_output;
  int register_count = 0;
  int row_terms = 0;
  int column_terms = 0;

  Routine() = default;
  explicit Routine(expr::Program lowered);
};

/// Where the values of a leaf are. Bools are int32 masks of 0 or -1.
struct Source {
  enum class Layout : uint8_t { Scalar, PerRow, PerLane, Grid };
  const void* data = nullptr;
  Layout layout = Layout::Scalar;
};

/// Where a node's vectors are, with steps in bytes. A step of 0 repeats a value along that axis.
struct Operand {
  const char* data;
  int row_step;
  int vector_step;
};

struct Frame {
  const Routine* routine = nullptr;
  const Parameters* parameters = nullptr;
  bool wide = false;  ///< Integers are int64, not int32. A program with doubles needs this.
  std::array<Source, expr::kInputCount> inputs;
  Source* row_terms = nullptr;
  Source* column_terms = nullptr;
  Operand* values = nullptr;
  char* registers = nullptr;
  int register_bytes = 0;
};

/// One instruction set's interpreter.
struct Interpreter {
  int lanes;       ///< The width of the grid.
  int real_bytes;  ///< The size of a float.
  /// The last node goes to `last_destination` instead of its register, unless that is null.
  void (*execute)(const Frame& frame, int rows, void* last_destination);
};

class Machine {
 public:
  /// The most elements in a grid. A few registers of this size stay in the first-level cache.
  static constexpr int kCapacity = 1024;

  Machine(const Interpreter& interpreter, const Routine& routine, const Parameters& parameters, bool wide,
          Arena& arena);

  Source& input(expr::Input which) { return frame_.inputs[static_cast<size_t>(which)]; }
  [[nodiscard]] Source& row_term(int slot) const { return frame_.row_terms[slot]; }
  [[nodiscard]] Source& column_term(int slot) const { return frame_.column_terms[slot]; }
  [[nodiscard]] int row_terms() const { return frame_.routine->row_terms; }
  [[nodiscard]] int column_terms() const { return frame_.routine->column_terms; }

  /// The first output is also written to `destination`, if given, which may be one of the sources.
  void run(int rows, void* destination = nullptr) const;

  /// A whole grid, valid until the next run.
  template <class T = char>
  [[nodiscard]] T* output(int index) const {
    return reinterpret_cast<T*>(const_cast<char*>(frame_.values[frame_.routine->program.outputs[index]].data));
  }
  [[nodiscard]] int outputs() const { return static_cast<int>(frame_.routine->program.outputs.size()); }
  [[nodiscard]] expr::Type output_type(int index) const { return frame_.routine->program.output(index).type; }
  [[nodiscard]] int output_bytes(int index) const;
  [[nodiscard]] int lanes() const { return interpreter_.lanes; }
  [[nodiscard]] bool wide() const { return frame_.wide; }

 private:
  const Interpreter& interpreter_;
  Frame frame_;
};

}  // namespace tilewright::cpu
