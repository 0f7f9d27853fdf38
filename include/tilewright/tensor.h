#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace tilewright {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float8E4M3,
  Float8E4M3Fnuz,
  Float8E5M2,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float8E4M3; }
constexpr bool is_float8(DType dtype) { return is_floating(dtype) && dtype < DType::Float16; }

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::Int16:
    case DType::Float16:
    case DType::BFloat16: return 2;
    case DType::Int32:
    case DType::Float32: return 4;
    case DType::Int64:
    case DType::Float64: return 8;
    default: return 1;
  }
}

enum class DeviceType : uint8_t { Cpu, Gpu };

struct Device {
  DeviceType type = DeviceType::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 8;

/// Borrowed memory with a shape. Strides count elements and are never negative.
/// A default-constructed view stands for an argument that was left out.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Device device;
  int rank = -1;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};

  TensorView() = default;
  /// A contiguous tensor.
  TensorView(const void* memory, DType type, std::initializer_list<int64_t> shape, Device where = {});
  /// Empty `steps` mean contiguous.
  TensorView(const void* memory, DType type, std::span<const int64_t> shape, std::span<const int64_t> steps,
             Device where = {});

  explicit operator bool() const { return rank >= 0; }

  [[nodiscard]] std::span<const int64_t> shape() const { return {sizes.data(), static_cast<size_t>(rank)}; }

  [[nodiscard]] int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < rank; ++d) count *= sizes[d];
    return count;
  }

  [[nodiscard]] bool is_contiguous() const {
    int64_t dense = 1;
    for (int d = rank - 1; d >= 0; dense *= sizes[d--]) {
      if (sizes[d] != 1 && strides[d] != dense) return numel() == 0;
    }
    return true;
  }

  /// Where the element with these leading indices lies, in elements from `data`.
  template <class... Index>
  [[nodiscard]] int64_t offset(Index... index) const {
    int64_t total = 0;
    [[maybe_unused]] int d = 0;
    ((total += index * strides[d++]), ...);
    return total;
  }

  template <class... Index>
  [[nodiscard]] char* address(Index... index) const {
    return static_cast<char*>(data) + offset(index...) * size_of(dtype);
  }
};

}  // namespace tilewright
