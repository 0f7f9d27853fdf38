#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace tilewright {

/// Asks for huge pages under fresh memory, whose page faults otherwise cost as much as a kernel's work on it.
void prefer_huge_pages(void* data, size_t bytes);

/// Uninitialised memory aligned to a cache line.
class Buffer {
 public:
  static constexpr size_t kAlignment = 64;

  Buffer() = default;
  explicit Buffer(size_t bytes);

  [[nodiscard]] char* data() const { return memory_.get(); }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  struct Release {
    void operator()(char* memory) const;
  };
  std::unique_ptr<char, Release> memory_;
  size_t size_ = 0;
};

/// A worker's scratch. Each thread keeps the memory of its last arena for its next one, so small calls allocate
/// nothing.
class Arena {
 public:
  Arena();
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Uninitialised, aligned to a cache line, and valid until the arena ends.
  template <class T = char>
  T* allocate(int64_t count) {
    return static_cast<T*>(take(static_cast<size_t>(count) * sizeof(T)));
  }

 private:
  void* take(size_t bytes);

  Buffer block_;
  size_t used_ = 0;
  std::vector<Buffer> overflow_;
};

}  // namespace tilewright
