// Makes the emulated instruction sets selectable in any program that links this file.
#include "amx.h"
#include "cpu/instruction_set.h"

namespace tilewright::cpu {

TILEWRIGHT_DEFINE_KERNEL_BUILD(baseline)
TILEWRIGHT_DEFINE_KERNEL_BUILD(avx512_model)
TILEWRIGHT_DEFINE_KERNEL_BUILD(avx512_bf16_model)

namespace {

bool check_emulated_amx() {
  static const bool passed = passes_self_test(amx_model_unit);
  return passed;
}

constexpr InstructionSet kEmulatedSets[] = {
    {"amx-bf16-model", check_emulated_amx, &baseline::kBuild, &avx512_bf16_model::kBuild, &amx_model_unit},
    {"avx512-bf16-model", [] { return true; }, &baseline::kBuild, &avx512_bf16_model::kBuild},
    {"avx512-model", [] { return true; }, &avx512_model::kBuild, &avx512_model::kBuild},
};

[[gnu::constructor]] void register_emulated_sets() { register_instruction_sets(kEmulatedSets); }

}  // namespace
}  // namespace tilewright::cpu
