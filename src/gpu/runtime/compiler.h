#pragma once

#include <span>
#include <string>
#include <vector>

#include "gpu/runtime/device.h"
#include "gpu/runtime/disk_cache.h"
#include "gpu/runtime/embedded.h"

namespace tilewright::gpu {

/// Everything that a compiler reads.
struct Unit {
  const KernelSource& source;
  std::vector<EmbeddedFile> includes;
  std::vector<std::string> flags;
};

/// A unit's includes and flags, as C interfaces take them.
struct UnitPointers {
  explicit UnitPointers(const Unit& unit);

  std::vector<const char*> paths, texts, flags;
};

class Compiler {
 public:
  virtual ~Compiler() = default;
  /// Its name and version. Not where it is installed, so that a cache can move.
  [[nodiscard]] virtual std::string identity() const = 0;
  /// Throws if it cannot compile for the card.
  [[nodiscard]] virtual std::vector<std::string> flags(const Properties& device) const = 0;
  /// Files that add to the embedded ones or take their place.
  [[nodiscard]] virtual std::span<const EmbeddedFile> own_files() const { return {}; }
  /// There is no code if it failed.
  [[nodiscard]] virtual Binary compile(const Unit& unit) const = 0;
};

/// NVRTC, hipRTC or SYCL's. Throws, saying how to get it, if it is not installed.
const Compiler& vendor_compiler(Dialect dialect);

/// For any compiler of the clang family.
std::vector<std::string> amd_flags(const Properties& device);

/// From the disk cache, or else from the compiler. A failed compile throws, with the compiler's log.
Binary build(const Compiler& compiler, const Properties& device, const KernelSource& source, bool plain_products);

}  // namespace tilewright::gpu
