#include "variants/name.h"

#include <array>

namespace tilewright::variants {
namespace {

struct VersionedBackend {
  std::string_view name;
  std::string_view undotted_prefix;
};

constexpr std::array<VersionedBackend, 4> kVersionedBackends = {
    {{"cuda", "cu"}, {"rocm", "rocm"}, {"xpu", "xpu"}, {"cann", "cann"}}};
constexpr std::array<std::string_view, 4> kPlainBackends = {"cpu", "metal", "neuron", "tpu"};
constexpr Version kFirstAbi3t = {3, 15};

/// Reads a name from left to right. A word is what lies between hyphens.
class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] std::string_view peek() const { return rest_.substr(0, rest_.find('-')); }

  std::string_view word() {
    const std::string_view head = peek();
    rest_.remove_prefix(std::min(rest_.size(), head.size() + 1));
    return head;
  }

  bool skip_prefix(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  bool skip_word(std::string_view expected) { return peek() == expected && !word().empty(); }

 private:
  std::string_view rest_;
};

bool is_spelled_right(std::string_view name) {
  constexpr std::string_view kCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
  return name.find_first_not_of(kCharacters) == std::string_view::npos && !name.contains("--") && !name.ends_with('-');
}

std::optional<Version> split_after(size_t major_digits, std::string_view digits) {
  if (major_digits >= digits.size()) return std::nullopt;
  return parse_version(digits.substr(0, major_digits), digits.substr(major_digits));
}

/// The last digit is the minor, but ROCm has had 7.14 as well as 10.1. No major before 4 is still built for.
std::optional<Version> parse_undotted(std::string_view backend, std::string_view digits) {
  if (backend == "rocm" && digits.size() > 2) return split_after(digits.front() >= '4' ? 1 : 2, digits);
  return split_after(digits.size() - 1, digits);
}

bool read_backend(Reader& reader, bool dotted, Variant& variant) {
  const std::string_view word = reader.word();
  if (std::ranges::contains(kPlainBackends, word)) {
    variant.backend = word;
    return true;
  }
  for (const auto& [name, prefix] : kVersionedBackends) {
    if (dotted ? word != name : !word.starts_with(prefix)) continue;
    variant.backend = name;
    variant.backend_version = dotted ? parse_dotted(reader.word()) : parse_undotted(name, word.substr(prefix.size()));
    return variant.backend_version.has_value();
  }
  return false;
}

bool read_platform(Reader& reader, bool dotted, Variant& variant) {
  Platform& platform = variant.platform.emplace();
  if (dotted) {
    const auto python = reader.skip_word("cpython") ? parse_dotted(reader.word()) : std::nullopt;
    if (!python) return false;
    platform.python = *python;
    platform.abi3t = *python >= kFirstAbi3t && reader.skip_word("abi3t");
    if (!platform.abi3t && !reader.skip_word("abi3")) return false;
  }
  platform.cpu = reader.word();
  platform.os = reader.word();
  return !platform.os.empty();
}

/// What follows the framework's name in a build with native code.
bool read_native(Reader& reader, Variant& variant) {
  const bool dotted = reader.skip_prefix("-");
  const auto version = dotted ? parse_dotted(reader.word()) : split_after(1, reader.word());
  if (!version) return false;
  variant.framework_version = *version;
  if (variant.framework == Framework::Torch && (reader.peek() == "cxx11" || reader.peek() == "cxx98"))
    variant.cxx11_abi = reader.word() == "cxx11";
  return read_backend(reader, dotted, variant) && read_platform(reader, dotted, variant);
}

/// What follows the framework's name in a build without native code.
bool read_pure(Reader& reader, Variant& variant) {
  const std::string_view word = reader.word();
  variant.backend = word == "npu" ? "cann" : word;
  return is_backend(variant.backend) || (word == "universal" && variant.framework != Framework::Sdk);
}

bool read_sdk(Reader& reader, Variant& variant) {
  if (reader.done()) return true;
  if (reader.peek() == "cpython") return read_platform(reader, true, variant);
  Reader ahead = reader;
  ahead.word();
  if (ahead.done()) return read_pure(reader, variant);
  return read_backend(reader, true, variant) && read_platform(reader, true, variant);
}

bool read(Reader& reader, Variant& variant) {
  const auto is = [&](bool matches, Framework framework) {
    variant.framework = framework;
    return matches;
  };
  if (is(reader.skip_word("sdk"), Framework::Sdk)) return read_sdk(reader, variant);
  if (is(reader.skip_word("mlx"), Framework::Mlx)) return read_pure(reader, variant);
  if (is(reader.skip_prefix("tvm-ffi"), Framework::TvmFfi)) return read_native(reader, variant);
  if (is(reader.skip_prefix("torch-stable-abi"), Framework::StableTorch)) return read_native(reader, variant);
  if (!is(reader.skip_prefix("torch"), Framework::Torch)) return false;
  if (Reader ahead = reader; ahead.skip_prefix("-") && !parse_dotted(ahead.peek())) {
    reader = ahead;
    return read_pure(reader, variant);
  }
  return read_native(reader, variant);
}

}  // namespace

std::optional<Variant> parse(std::string_view name) {
  Reader reader(name);
  Variant variant;
  return is_spelled_right(name) && read(reader, variant) && reader.done() ? std::optional(variant) : std::nullopt;
}

bool has_versions(std::string_view backend) {
  return std::ranges::contains(kVersionedBackends, backend, &VersionedBackend::name);
}

bool is_backend(std::string_view name) { return has_versions(name) || std::ranges::contains(kPlainBackends, name); }

}  // namespace tilewright::variants
