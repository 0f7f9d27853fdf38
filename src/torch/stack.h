// A boxed kernel's arguments and results.
#pragma once

#include <bit>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "torch/tensor.h"

namespace tilewright::binding {

/// The kernel owns its arguments, so it takes them all, in the schema's order, before it does anything that can fail.
class Stack {
 public:
  explicit Stack(uint64_t* slots) : slots_(slots) {}

  /// T is Tensor, std::string, int64_t, double, or a std::vector or std::optional of those.
  template <class T>
  T take() {
    return unbox(slots_[next_++], std::type_identity<T>{});
  }
  /// For "Tensor?".
  Tensor take_optional_tensor() { return take<std::optional<Tensor>>().value_or(Tensor()); }

  void give_bool(bool value) { slots_[0] = value ? 1 : 0; }
  void give(double value) { slots_[0] = std::bit_cast<uint64_t>(value); }

  void give(Tensor tensor) { slots_[0] = std::bit_cast<uint64_t>(tensor.release()); }

  void give(const std::string& text) {
    StringOpaque* handle = nullptr;
    succeed(torch_new_string_handle(text.data(), text.size(), &handle));
    slots_[0] = std::bit_cast<uint64_t>(handle);
  }

  void give(std::vector<Tensor> tensors) {
    StableListOpaque* list = nullptr;
    succeed(torch_new_list_reserve_size(tensors.size(), &list));
    for (Tensor& tensor : tensors) succeed(torch_list_push_back(list, std::bit_cast<uint64_t>(tensor.release())));
    slots_[0] = std::bit_cast<uint64_t>(list);
  }

 private:
  static int64_t unbox(uint64_t slot, std::type_identity<int64_t> /*type*/) { return std::bit_cast<int64_t>(slot); }
  static double unbox(uint64_t slot, std::type_identity<double> /*type*/) { return std::bit_cast<double>(slot); }
  static Tensor unbox(uint64_t slot, std::type_identity<Tensor> /*type*/) {
    return Tensor(std::bit_cast<AtenTensorOpaque*>(slot));
  }

  static std::string unbox(uint64_t slot, std::type_identity<std::string> /*type*/) {
    auto* handle = std::bit_cast<StringOpaque*>(slot);
    const char* data = nullptr;
    size_t length = 0;
    succeed(torch_string_c_str(handle, &data));
    succeed(torch_string_length(handle, &length));
    std::string text(data, length);
    succeed(torch_delete_string(handle));
    return text;
  }

  template <class T>
  static std::optional<T> unbox(uint64_t slot, std::type_identity<std::optional<T>> /*type*/) {
    const std::unique_ptr<uint64_t> inner(std::bit_cast<uint64_t*>(slot));
    return inner ? std::optional(unbox(*inner, std::type_identity<T>{})) : std::nullopt;
  }

  template <class T>
  static std::vector<T> unbox(uint64_t slot, std::type_identity<std::vector<T>> /*type*/) {
    auto* list = std::bit_cast<StableListOpaque*>(slot);
    size_t size = 0;
    succeed(torch_list_size(list, &size));
    std::vector<T> items;
    items.reserve(size);
    for (size_t n = 0; n < size; ++n) {
      uint64_t item = 0;
      succeed(torch_list_get_item(list, n, &item));
      items.push_back(unbox(item, std::type_identity<T>{}));
    }
    succeed(torch_delete_list(list));
    return items;
  }

  uint64_t* slots_;
  size_t next_ = 0;
};

}  // namespace tilewright::binding
