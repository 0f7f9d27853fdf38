#include "gpu/runtime/library.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/system.h"

namespace tilewright::gpu {
namespace {

namespace fs = std::filesystem;

bool has_stem(const fs::path& file, std::string_view stem) { return file.filename().native().starts_with(stem); }

/// The latest version first.
std::vector<fs::path> libraries_in(const fs::path& directory, std::string_view stem) {
  std::vector<fs::path> files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(directory, absent)) {
    if (has_stem(entry.path(), stem)) files.push_back(entry.path());
  }
  std::sort(files.rbegin(), files.rend());
  return files;
}

}  // namespace

fs::path loaded_library(std::string_view stem) {
  const std::vector<fs::path> loaded = system::loaded_libraries();
  const auto found = std::ranges::find_if(loaded, [&](const fs::path& file) { return has_stem(file, stem); });
  return found == loaded.end() ? fs::path() : *found;
}

fs::path directory_from(const char* variable, std::string_view below) {
  const char* value = std::getenv(variable);
  std::error_code ignored;
  return value == nullptr || *value == '\0' ? fs::path() : fs::absolute(value, ignored) / below;
}

Library::Library(std::string_view stem, const std::vector<fs::path>& places) {
  if (open(loaded_library(stem))) return;
  for (const fs::path& place : places) {
    for (const fs::path& file : place.is_absolute() ? libraries_in(place, stem) : std::vector{place}) {
      if (open(file)) return;
    }
  }
}

bool Library::open(const fs::path& file) {
  if (file.empty()) return false;
  handle_ = system::open_library(file);
  if (handle_ == nullptr && file.is_absolute() && complaint_.empty())
    complaint_ = concat("\n", system::library_error());
  return handle_ != nullptr;
}

fs::path Library::path() const { return handle_ == nullptr ? fs::path() : system::path_of_library(handle_); }

void* Library::address(const std::string& name) const {
  return handle_ == nullptr ? nullptr : system::find_symbol(handle_, name.c_str());
}

}  // namespace tilewright::gpu
