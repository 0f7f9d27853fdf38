#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "tilewright/cpu.h"

namespace tilewright::test {

/// A fixture that forces each instruction set that runs on this machine.
class OnEachInstructionSet : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { cpu::select_instruction_set(GetParam()); }
  void TearDown() override { cpu::select_instruction_set(""); }

  /// An instruction set with bf16 products has kernels of its own only for that dtype.
  static bool is_for_bfloat16() { return GetParam().contains("bf16"); }
  static DType own_dtype() { return is_for_bfloat16() ? DType::BFloat16 : DType::Float32; }
};

inline std::string instruction_set_label(const testing::TestParamInfo<std::string_view>& info) {
  std::string name(info.param);
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
}

}  // namespace tilewright::test

#define INSTANTIATE_ON_EACH_INSTRUCTION_SET(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(cpu::supported_instruction_sets()), instruction_set_label)
