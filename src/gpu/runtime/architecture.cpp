#include "gpu/runtime/architecture.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"

namespace tilewright::gpu {
namespace {

struct Family {
  Dialect dialect;
  int first_version;
  int last_version;
  int processors;
  int shared_kibibytes;
};

// The first that matches counts. A driver's own figures replace these.
constexpr std::array<Family, 14> kFamilies = {{
    {Dialect::Nvidia, 80, 80, 108, 163},
    {Dialect::Nvidia, 87, 87, 16, 163},
    {Dialect::Nvidia, 86, 89, 128, 99},
    {Dialect::Nvidia, 90, 90, 132, 227},
    {Dialect::Nvidia, 100, 119, 148, 227},
    {Dialect::Nvidia, 120, 999, 170, 99},
    {Dialect::Cdna, 0x90a, 0x90a, 104, 64},
    {Dialect::Cdna, 0x942, 0x942, 304, 64},
    {Dialect::Cdna, 0x950, 0x950, 256, 160},
    {Dialect::Rdna, 0x1100, 0x1103, 48, 64},
    {Dialect::Rdna, 0x1150, 0x1153, 20, 64},
    {Dialect::Rdna, 0x1200, 0x1201, 32, 64},
    // Intel: xe2 stands for every card with XMX for waves of 16, and xe1 for the rest.
    {Dialect::Intel, 1, 1, 32, 63},
    {Dialect::Intel, 2, 2, 20, 127},
}};

std::string_view prefix_of(Dialect dialect) {
  return dialect == Dialect::Nvidia ? "sm_" : (dialect == Dialect::Intel ? "xe" : "gfx");
}

/// 0 if the name is not of that dialect's vendor.
int version_of(std::string_view name, Dialect dialect) {
  const std::string_view prefix = prefix_of(dialect);
  if (!name.starts_with(prefix)) return 0;
  int version = 0;
  const char* end = name.data() + name.size();
  return std::from_chars(name.data() + prefix.size(), end, version, prefix == "gfx" ? 16 : 10).ptr == end ? version : 0;
}

/// Mirrors TW_FP8_PRODUCTS and CardFloat8.
std::optional<DType> fp8_of(Dialect dialect, int version) {
  if (version == 0x942) return DType::Float8E4M3Fnuz;
  const bool has_e4m3 =
      dialect == Dialect::Nvidia ? version == 89 || version >= 120 : version == 0x950 || version >= 0x1200;
  return has_e4m3 ? std::optional(DType::Float8E4M3) : std::nullopt;
}

}  // namespace

Properties properties_of(std::string_view architecture) {
  for (const Family& family : kFamilies) {
    const bool nvidia = family.dialect == Dialect::Nvidia;
    const bool intel = family.dialect == Dialect::Intel;
    const int version = version_of(architecture, family.dialect);
    if (version < family.first_version || version > family.last_version) continue;
    return {.name = std::string(architecture),
            .architecture = std::string(architecture),
            .dialect = family.dialect,
            .wave_size = family.dialect == Dialect::Cdna ? 64 : (intel ? 16 : 32),
            .processors = family.processors,
            .shared_bytes = family.shared_kibibytes * 1024,
            .version = version,
            .has_tf32 = nvidia || version == 0x942 || (intel && version == 2),
            .runs_hopper_kernels = nvidia && version == 90,
            .fp8 = fp8_of(family.dialect, version)};
  }
  fail<std::runtime_error>("tilewright: the GPU architecture '", architecture,
                           "' is not supported. It needs NVIDIA sm_80 or later, AMD CDNA 2 to 4 (gfx90a, gfx942, "
                           "gfx950), AMD RDNA 3 or 4 (gfx110x, gfx115x, gfx120x), or Intel Xe (xe1, xe2)");
}

int select_nvidia_target(int device_version, std::span<const int> compiler_versions) {
  return std::ranges::contains(compiler_versions, device_version) ? device_version : device_version / 10 * 10;
}

std::vector<std::string> dialect_flags(const Properties& device) {
  static constexpr std::array kMacros = {"-DTW_NVIDIA", "-DTW_CDNA", "-DTW_RDNA", "-DTW_INTEL"};
  std::vector<std::string> flags = {kMacros.at(static_cast<size_t>(device.dialect)),
                                    concat("-DTW_ARCHITECTURE=", device.version)};
  // Only Intel's cards leave the choice to the kernel.
  if (device.dialect == Dialect::Intel) flags.push_back(concat("-DTW_WAVE_SIZE=", device.wave_size));
  return flags;
}

}  // namespace tilewright::gpu
