#include "cpu/interpreter/machine.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tilewright::cpu {

using expr::Node;
using expr::Op;

Routine::Routine(expr::Program lowered) : program(std::move(lowered)), is_output(program.nodes.size()) {
  const int count = static_cast<int>(program.nodes.size());
  std::vector<int> last_use(count);
  for (int n = 0; n < count; ++n) {
    const Node& node = program.nodes[n];
    for (int k = 0; k < arity(node.op); ++k) last_use[node.operands[k]] = n;
    if (node.op == Op::RowTerm) row_terms = std::max(row_terms, node.slot + 1);
    if (node.op == Op::ColumnTerm) column_terms = std::max(column_terms, node.slot + 1);
  }
  for (const int output : program.outputs) is_output[output] = true;

  std::vector<int> free;
  for (int n = 0; n < count; ++n) {
    // A result never shares a register with its operands, whose layout and element size may differ from its own.
    if (free.empty()) free.push_back(register_count++);
    registers.push_back(free.back());
    free.pop_back();
    for (const int operand : program.nodes[n].operands) {
      if (operand < 0 || last_use[operand] != n || is_output[operand]) continue;
      free.push_back(registers[operand]);
      last_use[operand] = -1;
    }
  }
}

Machine::Machine(const Interpreter& interpreter, const Routine& routine, const Parameters& parameters, bool wide,
                 Arena& arena)
    : interpreter_(interpreter) {
  const int register_bytes = kCapacity * std::max(wide ? 8 : 4, interpreter.real_bytes) + 3 * Buffer::kAlignment;
  frame_.routine = &routine;
  frame_.parameters = &parameters;
  frame_.wide = wide;
  frame_.row_terms = arena.allocate<Source>(routine.row_terms);
  frame_.column_terms = arena.allocate<Source>(routine.column_terms);
  frame_.values = arena.allocate<Operand>(std::ssize(routine.program.nodes));
  frame_.registers = arena.allocate(int64_t{routine.register_count} * register_bytes);
  frame_.register_bytes = register_bytes;
}

void Machine::run(int rows, void* destination) const {
  const expr::Program& program = frame_.routine->program;
  if (program.outputs.empty()) return;
  const bool direct = program.outputs[0] + 1 == std::ssize(program.nodes);
  interpreter_.execute(frame_, rows, direct ? destination : nullptr);
  if (destination != nullptr && !direct) {
    std::memcpy(destination, output(0), static_cast<size_t>(rows) * lanes() * output_bytes(0));
  }
}

int Machine::output_bytes(int index) const {
  if (output_type(index) == expr::Type::Double) return sizeof(double);
  if (output_type(index) == expr::Type::Float) return interpreter_.real_bytes;
  return output_type(index) == expr::Type::Int && frame_.wide ? 8 : 4;
}

}  // namespace tilewright::cpu
