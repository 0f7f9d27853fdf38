#include <exception>
#include <mutex>
#include <set>

#include "core/fork_safety.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

auto& families() {
  static std::vector<std::vector<Operator> (*)()> all;
  return all;
}

void define_operators(const char* space) {
  // The two libraries are never deleted: the operators stay for the life of the process.
  TorchLibraryOpaque* schemas = nullptr;
  TorchLibraryOpaque* kernels = nullptr;
  succeed(aoti_torch_library_init_fragment(space, "tilewright", 0, &schemas));
  succeed(aoti_torch_library_init_impl(space, "CompositeExplicitAutograd", "tilewright", 0, &kernels));
  for (const auto& family : families()) {
    for (const auto& [schema, kernel] : family()) {
      succeed(aoti_torch_library_def(schemas, schema.c_str()));
      succeed(torch_library_impl(kernels, schema.substr(0, schema.find('(')).c_str(), kernel, kAbiVersion));
    }
  }
}

}  // namespace

Registration::Registration(std::vector<Operator> (*family)()) noexcept { families().push_back(family); }

}  // namespace tilewright::binding

/// Defines the operators in `torch.ops.<space>`, once. Returns 0 on success.
extern "C" [[gnu::visibility("default")]] int tilewright_register(const char* space) {
  try {
    static constinit tilewright::ForkSafeMutex mutex;
    const std::lock_guard lock(mutex);
    // PyTorch keeps the pointer to a namespace's name.
    static auto& registered = *new std::set<std::string>;
    if (const auto [name, added] = registered.emplace(space); added)
      tilewright::binding::define_operators(name->c_str());
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}
