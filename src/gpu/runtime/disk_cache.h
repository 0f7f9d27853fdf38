// Compiled kernels on disk. No failure here is an error: it only means compiling again.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tilewright::gpu {

struct Binary {
  std::string code;
  std::string log;
};

/// A 128-bit FNV-1a hash of a sequence of strings. It tells accidents apart, and is no defence against forgery.
class Digest {
 public:
  Digest& add(std::string_view text);
  /// 32 hexadecimal digits.
  [[nodiscard]] std::string text() const;

 private:
  __uint128_t state_ = __uint128_t{0x6C62272E07BB0142} << 64 | 0x62B821756295C58D;
};

/// Under TILEWRIGHT_CACHE, XDG_CACHE_HOME or HOME. Empty if none is set.
std::filesystem::path cache_directory();

/// Nothing if the entry is absent or damaged.
std::optional<Binary> read_cached(const std::string& name);

/// Other processes see either the whole entry or none of it.
void write_cached(const std::string& name, const Binary& binary);

}  // namespace tilewright::gpu
