// The grammar of variant names, in both formats:
//   torch213-cxx11-cu130-x86_64-linux
//   torch-2.13-cxx11-cuda-13.0-cpython-3.9-abi3-x86_64-linux
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "variants/version.h"

namespace tilewright::variants {

enum class Framework : uint8_t { StableTorch, Torch, TvmFfi, Mlx, Sdk };

/// What only a build with native code states.
struct Platform {
  Version python = {3, 9};
  bool abi3t = false;
  std::string_view cpu;
  std::string_view os;
};

/// Views into the name that it was parsed from.
struct Variant {
  Framework framework = Framework::Torch;
  Version framework_version;
  std::optional<bool> cxx11_abi;
  /// As a system names it, "universal", or empty for an SDK that suits every backend.
  std::string_view backend;
  std::optional<Version> backend_version;
  std::optional<Platform> platform;
};

std::optional<Variant> parse(std::string_view name);

bool is_backend(std::string_view name);
bool has_versions(std::string_view backend);

}  // namespace tilewright::variants
