// Device source that is part of the library.
#pragma once

#include <span>
#include <string_view>

namespace tilewright::gpu {

/// Both strings end in a null character, which their sizes leave out.
struct EmbeddedFile {
  std::string_view path;
  std::string_view text;
};

/// Everything under src/gpu/kernels.
std::span<const EmbeddedFile> kernel_files();

}  // namespace tilewright::gpu
