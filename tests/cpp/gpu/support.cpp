#include "gpu/support.h"

#include <algorithm>

#include "gpu/runtime/library.h"

namespace tilewright::test {
namespace {

// Keeps test kernels out of the user's own cache.
[[maybe_unused]] const int cache_in_build_tree = setenv("TILEWRIGHT_CACHE", TILEWRIGHT_TEST_CACHE, 1);

void assign(const char* name, const char* value) { value != nullptr ? setenv(name, value, 1) : unsetenv(name); }

}  // namespace

std::vector<const char*> sycl_gpus() {
  if (gpu::directory_from("TILEWRIGHT_SYCL_ROOT", "").empty()) return {};
  return {"sycl16:xe1", "sycl32:xe1"};
}

gpu::KernelSource test_kernel(std::string_view name, std::string_view type) {
  const auto file = std::ranges::find(gpu::test_files(), concat(name, ".h"), &gpu::EmbeddedFile::path);
  require(file != gpu::test_files().end(), "there is no test kernel ", name);
  return {concat("#include \"dialect/dialect.h\"\nnamespace tw { using T = ", type, "; }\n", file->text),
          std::string(name)};
}

gpu::KernelSource small_kernel(std::string_view body) {
  return {concat("#include \"dialect/dialect.h\"\nnamespace tw {\nTW_KERNEL(small, 64, 1)(int32_t* out) {\n", body,
                 "\n}\n}\n"),
          "small"};
}

std::string name_of(const testing::TestParamInfo<const char*>& info) {
  std::string name = info.param;
  std::ranges::replace(name, ':', '_');
  return name;
}

Setting::Setting(const char* name, const char* value) : name_(name) {
  if (const char* previous = std::getenv(name)) previous_ = previous;
  assign(name, value);
}

Setting::~Setting() { assign(name_, previous_ ? previous_->c_str() : nullptr); }

}  // namespace tilewright::test
