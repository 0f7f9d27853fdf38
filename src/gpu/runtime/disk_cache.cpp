// An entry is a line with a checksum and the size of the code, then the code, then the log.
#include "gpu/runtime/disk_cache.h"

#include <fstream>
#include <random>
#include <sstream>

#include "core/error.h"
#include "core/system.h"
#include "gpu/runtime/library.h"

namespace tilewright::gpu {
namespace {

namespace fs = std::filesystem;

std::string checksum(const std::string& name, const Binary& binary) {
  return Digest().add(name).add(binary.code).add(binary.log).text();
}

}  // namespace

Digest& Digest::add(std::string_view text) {
  constexpr __uint128_t kPrime = __uint128_t{1} << 88 | 0x13B;
  // The size keeps ("ab", "c") apart from ("a", "bc").
  state_ = (state_ ^ text.size()) * kPrime;
  for (const char byte : text) state_ = (state_ ^ static_cast<uint8_t>(byte)) * kPrime;
  return *this;
}

std::string Digest::text() const {
  std::string digits;
  for (int shift = 124; shift >= 0; shift -= 4) digits += "0123456789abcdef"[static_cast<size_t>(state_ >> shift & 15)];
  return digits;
}

fs::path cache_directory() {
  for (const fs::path& directory :
       {directory_from("TILEWRIGHT_CACHE", "kernels"), directory_from("XDG_CACHE_HOME", "tilewright/kernels"),
        directory_from("HOME", ".cache/tilewright/kernels")}) {
    if (!directory.empty()) return directory;
  }
  return {};
}

std::optional<Binary> read_cached(const std::string& name) {
  const fs::path directory = cache_directory();
  if (directory.empty()) return std::nullopt;
  std::ifstream file(directory / name, std::ios::binary);
  std::string expected;
  size_t code_bytes = 0;
  if (!(file >> expected >> code_bytes) || file.get() != '\n') return std::nullopt;
  std::ostringstream rest;
  rest << file.rdbuf();
  const std::string body = std::move(rest).str();
  if (code_bytes > body.size()) return std::nullopt;
  Binary binary{body.substr(0, code_bytes), body.substr(code_bytes)};
  return checksum(name, binary) == expected ? std::optional(std::move(binary)) : std::nullopt;
}

void write_cached(const std::string& name, const Binary& binary) {
  const fs::path directory = cache_directory();
  if (directory.empty()) return;
  std::error_code failure;
  fs::create_directories(directory, failure);
  // Containers that share a directory may share process ids too.
  const fs::path draft = directory / concat(".", name, ".", system::process_id(), ".", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << concat(checksum(name, binary), " ", binary.code.size(), "\n") << binary.code << binary.log;
  file.close();
  if (file) fs::rename(draft, directory / name, failure);
  if (!file || failure) fs::remove(draft, failure);
}

}  // namespace tilewright::gpu
