#include "cpu/instruction_set.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <ranges>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "core/error.h"
#include "core/fork_safety.h"
#include "core/system.h"
#include "tilewright/cpu.h"

#ifdef __aarch64__
#include "cpu/units/smmla.h"
#endif

namespace tilewright::cpu {

TILEWRIGHT_DEFINE_KERNEL_BUILD(float64)
#ifdef __x86_64__
TILEWRIGHT_DEFINE_KERNEL_BUILD(avx2)
TILEWRIGHT_DEFINE_KERNEL_BUILD(avx512)
TILEWRIGHT_DEFINE_KERNEL_BUILD(avx512_bf16)
#endif
#ifdef __aarch64__
TILEWRIGHT_DEFINE_KERNEL_BUILD(neon)
TILEWRIGHT_DEFINE_KERNEL_BUILD(neon_bf16)
#else
TILEWRIGHT_DEFINE_KERNEL_BUILD(baseline)
#endif

namespace {

bool always() { return true; }

template <const MatrixUnit& Unit, bool (*Present)()>
bool works() {
  return initialize_once([] { return Present() && passes_self_test(Unit); });
}

#ifdef __x86_64__

/// Every CPU that has AVX2 and FMA has F16C too.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

bool has_amx() {
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  unsigned a = 0, b = 0, c = 0, d = 0;
  return has_avx512_bf16() && __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & kTilesAndBf16) == kTilesAndBf16 &&
         system::request_tile_registers();
}

#endif

/// The first supported entry is the default.
constexpr InstructionSet kSets[] = {
#ifdef __x86_64__
    {"amx-bf16", works<amx_unit, has_amx>, &avx512::kBuild, &avx512_bf16::kBuild, &amx_unit},
    {"avx512-bf16", has_avx512_bf16, &avx512::kBuild, &avx512_bf16::kBuild},
    {"avx512", has_avx512, &avx512::kBuild, &avx512::kBuild},
    {"avx2", has_avx2, &avx2::kBuild, &avx2::kBuild},
#endif
#ifdef __aarch64__
    {"neon-bf16-i8mm", [] { return works<bfmmla_unit, system::has_arm_bfloat16>() && smmla_works(); }, &neon::kBuild,
     &neon_bf16::kBuild, &bfmmla_unit, true},
    {"neon-bf16", works<bfmmla_unit, system::has_arm_bfloat16>, &neon::kBuild, &neon_bf16::kBuild, &bfmmla_unit},
    {"neon", always, &neon::kBuild, &neon::kBuild},
#else
    {"baseline", always, &baseline::kBuild, &baseline::kBuild},
#endif
};

std::span<const InstructionSet> registered_sets;

auto get_all_sets() { return std::array{std::span<const InstructionSet>(kSets), registered_sets} | std::views::join; }

const InstructionSet* find(std::string_view name, std::string_view who) {
  std::string known;
  for (const InstructionSet& set : get_all_sets()) {
    if (set.name == name) return &set;
    known += concat(" ", set.name);
  }
  fail(who, ": \"", name, "\" is not an instruction set; the choices are", known);
}

const InstructionSet& best_allowed() {
  const char* cap = std::getenv("TILEWRIGHT_CPU");  // NOLINT(concurrency-mt-unsafe)
  const InstructionSet* set = cap != nullptr && *cap != 0 ? find(cap, "TILEWRIGHT_CPU") : kSets;
  while (!set->is_supported()) ++set;
  return *set;
}

std::atomic<const InstructionSet*> selected = nullptr;

const InstructionSet& current() {
  if (selected == nullptr) selected = &best_allowed();
  return *selected;
}

}  // namespace

std::vector<std::string_view> supported_instruction_sets() {
  std::vector<std::string_view> names;
  for (const InstructionSet& set : get_all_sets()) {
    if (set.is_supported()) names.push_back(set.name);
  }
  return names;
}

std::string_view instruction_set() { return current().name; }

void select_instruction_set(std::string_view name) {
  const InstructionSet& set = name.empty() ? best_allowed() : *find(name, "select_instruction_set");
  require(set.is_supported(), "select_instruction_set: this CPU lacks ", name);
  selected = &set;
}

void register_instruction_sets(std::span<const InstructionSet> sets) noexcept { registered_sets = sets; }

const KernelBuild& get_kernel_build(DType dtype) {
  if (dtype == DType::Float64) return float64::kBuild;
  return dtype == DType::BFloat16 ? *current().bfloat16 : *current().general;
}

const MatrixUnit* matrix_unit() { return current().unit; }

#ifdef __aarch64__
bool uses_smmla() { return current().has_smmla; }
#endif

std::string_view product_instructions(DType dtype, std::string_view kernels) {
  return dtype == DType::BFloat16 && current().unit != nullptr ? current().name : kernels;
}

}  // namespace tilewright::cpu
