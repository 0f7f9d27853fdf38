// Programs that the tests run.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "gpu/runtime/compiler.h"

namespace tilewright::emulator {

/// A new directory, which is removed with its contents.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Returns the file's path.
  std::filesystem::path write(std::string_view name,
                              std::string_view contents) const;  // NOLINT(modernize-use-nodiscard)

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);

struct Outcome {
  bool succeeded;
  std::string output;
};

Outcome run_program(const std::vector<std::string>& command);

/// Builds kernels for the emulator, as shared libraries. Watched ones tell of each access.
const gpu::Compiler& host_compiler(bool watched = false);

/// Builds for AMD cards that the installed hipRTC does not know. Throws if it is not installed.
const gpu::Compiler& clang_for_amd();

}  // namespace tilewright::emulator
