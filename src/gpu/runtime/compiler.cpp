#include "gpu/runtime/compiler.h"

#include <algorithm>

#include "core/error.h"
#include "gpu/runtime/architecture.h"

namespace tilewright::gpu {
namespace {

const EmbeddedFile* find_file(std::span<const EmbeddedFile> files, std::string_view path) {
  const auto found = std::ranges::find(files, path, &EmbeddedFile::path);
  return found == files.end() ? nullptr : &*found;
}

/// Adds every file that `text` may include, whatever conditions surround the directive. Only those enter the cache's
/// key, so a release keeps the entries of the kernels that it does not change.
void gather_includes(std::string_view text, const Compiler& compiler, std::vector<EmbeddedFile>& includes) {
  constexpr std::string_view kDirective = "#include \"";
  for (size_t at = text.find(kDirective); at != std::string_view::npos; at = text.find(kDirective, at)) {
    at += kDirective.size();
    const std::string_view path = text.substr(at, text.find('"', at) - at);
    const EmbeddedFile* file = find_file(compiler.own_files(), path);
    if (file == nullptr) file = find_file(kernel_files(), path);
    if (file == nullptr || find_file(includes, path) != nullptr) continue;
    includes.push_back(*file);
    gather_includes(file->text, compiler, includes);
  }
}

std::string cache_name(const Compiler& compiler, const Properties& device, const Unit& unit) {
  Digest key;
  key.add(compiler.identity()).add(unit.source.text);
  for (const std::string& flag : unit.flags) key.add(flag);
  for (const auto& [path, text] : unit.includes) key.add(path).add(text);
  return concat(unit.source.entry, "-", device.architecture, "-", key.text());
}

}  // namespace

UnitPointers::UnitPointers(const Unit& unit) {
  for (const auto& [path, text] : unit.includes) {
    paths.push_back(path.data());  // NOLINT(bugprone-suspicious-stringview-data-usage)
    texts.push_back(text.data());  // NOLINT(bugprone-suspicious-stringview-data-usage)
  }
  for (const std::string& flag : unit.flags) flags.push_back(flag.c_str());
}

std::vector<std::string> amd_flags(const Properties& device) {
  // "Unsafe" atomics are the hardware's own float additions, which are right for ordinary device memory.
  return {"--offload-arch=" + device.architecture,
          "-std=c++20",
          "-O3",
          "-ffp-contract=off",
          "-fno-strict-aliasing",
          "-munsafe-fp-atomics"};
}

Binary build(const Compiler& compiler, const Properties& device, const KernelSource& source, bool plain_products) {
  Unit unit{source, {}, compiler.flags(device)};
  for (std::string& flag : dialect_flags(device)) unit.flags.push_back(std::move(flag));
  if (plain_products) unit.flags.emplace_back("-DTW_PLAIN_PRODUCTS");
  gather_includes(source.text, compiler, unit.includes);

  const std::string name = cache_name(compiler, device, unit);
  if (std::optional<Binary> cached = read_cached(name)) return *std::move(cached);
  Binary binary = compiler.compile(unit);
  require<std::runtime_error>(!binary.code.empty(), "tilewright: ", compiler.identity(), " could not compile ",
                              source.entry, " for ", device.architecture, ":\n", binary.log);
  write_cached(name, binary);
  return binary;
}

}  // namespace tilewright::gpu
