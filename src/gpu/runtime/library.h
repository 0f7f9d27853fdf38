// Shared libraries that are opened at run time, and never closed.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tilewright::gpu {

/// The loaded library whose file name starts with `stem`, or an empty path.
std::filesystem::path loaded_library(std::string_view stem);

/// The directory that an environment variable names, joined with `below`, or an empty path if it is not set.
std::filesystem::path directory_from(const char* variable, std::string_view below);

class Library {
 public:
  /// Takes the loaded library whose name starts with `stem`, or else the first that opens of `places`. An absolute
  /// place is a directory to look in, and any other is a name for the loader to find.
  Library(std::string_view stem, const std::vector<std::filesystem::path>& places);

  explicit operator bool() const { return handle_ != nullptr; }
  /// What the loader said of the first library that was there but did not open.
  [[nodiscard]] const std::string& complaint() const { return complaint_; }
  [[nodiscard]] std::filesystem::path path() const;

  /// Null if there is none.
  template <class Function>
  [[nodiscard]] Function* find(const std::string& name) const {
    return reinterpret_cast<Function*>(address(name));
  }

 private:
  bool open(const std::filesystem::path& file);
  [[nodiscard]] void* address(const std::string& name) const;

  void* handle_ = nullptr;
  std::string complaint_;
};

}  // namespace tilewright::gpu
