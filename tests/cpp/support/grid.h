// Runs a program on an instruction set's interpreter.
#pragma once

#include <cstring>
#include <vector>

#include "cpu/kernels.h"
#include "support/programs.h"

namespace tilewright::test {

using Layout = cpu::Source::Layout;

class Grid {
 public:
  Grid(DType dtype, const Program& program, const Parameters& parameters, bool wide)
      : interpreter_(cpu::kernels_for(dtype).interpreter),
        routine_(program),
        machine(interpreter_, routine_, parameters, wide || dtype == DType::Float64, arena_) {}

  [[nodiscard]] int bytes_of(Type type) const {
    if (type == Type::Double) return sizeof(double);
    if (type == Type::Float) return interpreter_.real_bytes;
    return type == Type::Int && machine.wide() ? 8 : 4;
  }

  /// Stores values as the interpreter wants them.
  cpu::Source source(const std::vector<Real>& values, Type type, Layout layout) {
    const int bytes = bytes_of(type);
    std::vector<char>& memory = sources_.emplace_back(values.size() * bytes);
    for (size_t n = 0; n < values.size(); ++n) {
      const auto put = [&](auto x) { std::memcpy(&memory[n * bytes], &x, bytes); };
      if (!is_real(type)) {
        put(static_cast<int64_t>(type == Type::Bool ? -values[n] : values[n]));
      } else {
        bytes == 8 ? put(static_cast<double>(values[n])) : put(static_cast<float>(values[n]));
      }
    }
    return {memory.data(), layout};
  }

  [[nodiscard]] Real output(int index, int element) const {
    const Type type = machine.output_type(index);
    const auto get = [&]<class T>(T) -> Real { return machine.output<T>(index)[element]; };
    if (type == Type::Bool) return -get(int32_t{});
    if (type == Type::Int) return machine.wide() ? get(int64_t{}) : get(int32_t{});
    return bytes_of(type) == 8 ? get(double{}) : get(float{});
  }

 private:
  const cpu::Interpreter& interpreter_;
  cpu::Routine routine_;
  Arena arena_;
  std::vector<std::vector<char>> sources_;

 public:
  cpu::Machine machine;
};

}  // namespace tilewright::test
