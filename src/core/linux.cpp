#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/fork_safety.h"
#include "core/system.h"

namespace tilewright::system {
namespace {

bool has_arm_capability([[maybe_unused]] int bit) {
#ifdef __aarch64__
  return (getauxval(AT_HWCAP2) >> bit & 1) != 0;
#else
  return false;
#endif
}

}  // namespace

namespace fs = std::filesystem;

void* open_library(const fs::path& file) { return dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL); }

std::string library_error() {
  const char* text = dlerror();
  return text != nullptr ? text : "";
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

fs::path path_of_library(void* library) {
  link_map* map = nullptr;
  std::error_code ignored;
  return dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? fs::canonical(map->l_name, ignored)
                                                                         : fs::path();
}

std::vector<fs::path> loaded_libraries() {
  // The loader holds a lock while it iterates, and does not reset that one in a child.
  const ForkBlocker blocker;
  std::vector<fs::path> loaded;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* list) {
        static_cast<std::vector<fs::path>*>(list)->emplace_back(library->dlpi_name);
        return 0;
      },
      &loaded);
  return loaded;
}

fs::path own_library() {
  Dl_info symbol{};
  link_map* map = nullptr;
  if (dladdr1(reinterpret_cast<void*>(own_library), &symbol, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP) == 0)
    return {};
  std::error_code ignored;
  // Not the target of a link: a Hub snapshot's files are links into a store of blobs.
  return *map->l_name != '\0' ? fs::absolute(map->l_name, ignored) : fs::read_symlink("/proc/self/exe", ignored);
}

void advise_huge_pages(void* data, size_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }

int process_id() { return getpid(); }

void register_fork_handlers(void (*prepare)(), void (*in_parent)(), void (*in_child)()) noexcept {
  pthread_atfork(prepare, in_parent, in_child);
}

bool request_tile_registers() {
#ifdef __x86_64__
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers before Linux 5.16 lack.
  return syscall(SYS_arch_prctl, 0x1023, 18) == 0;
#else
  return false;
#endif
}

// HWCAP2_BF16 and HWCAP2_I8MM, which older headers lack.
bool has_arm_bfloat16() { return has_arm_capability(14); }
bool has_arm_int8_matrices() { return has_arm_capability(13); }

}  // namespace tilewright::system
