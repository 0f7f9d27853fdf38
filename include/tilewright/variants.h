// Chooses among the builds of a Hub kernel, by their variant names.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tilewright::variants {

/// Where a build is to run. A version starts with "major.minor", as "2.14.1+cu130" does; an empty one means "absent".
struct System {
  std::string cpu = "x86_64";
  std::string os = "linux";
  std::string torch;
  /// Only Linux has the distinction.
  std::optional<bool> cxx11_abi;
  /// cpu, cuda, rocm, xpu, cann, metal, neuron or tpu. The second to the fifth need a version.
  std::string backend = "cpu";
  std::string backend_version;
  /// A compute capability such as "9.0", or an AMD target such as "gfx942". Empty if there is no card to check.
  std::string gpu;
  std::string python = "3.10";
  bool free_threaded = false;
  std::string macos;
  std::string tvm_ffi;
  bool mlx = false;
};

struct Build {
  std::string variant;
  /// From its metadata, such as "8.0", "9.0a", "9.0+PTX" or "gfx942". None means any card.
  std::vector<std::string> architectures;
};

struct Decision {
  /// Its place among the builds.
  size_t build = 0;
  bool accepted = false;
  /// Whether the name is a variant's in either format.
  bool well_formed = false;
  std::string reason;
};

/// One decision per build: the accepted ones first, in order of preference, and malformed names last.
/// Throws std::invalid_argument, naming the field, for a system that makes no sense.
std::vector<Decision> resolve(std::span<const Build> builds, const System& system);

}  // namespace tilewright::variants
