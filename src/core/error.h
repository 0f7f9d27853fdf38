#pragma once

#include <concepts>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tilewright/tensor.h"

namespace tilewright {

std::string to_text(DType dtype);
std::string to_text(Device device);
/// "[1,6,128,64]"
std::string to_text(std::span<const int64_t> shape);
inline std::string to_text(const TensorView& tensor) { return to_text(tensor.shape()); }
inline std::string to_text(std::string_view text) { return std::string(text); }

/// The shortest text that parses back to `number`.
std::string to_text(float number);
std::string to_text(double number);

template <std::integral Integer>
std::string to_text(Integer number) {
  return std::to_string(number);
}

/// Returns `parts` with `separator` between each two.
std::string join(std::span<const std::string> parts, std::string_view separator = ", ");

/// A type-erased reference to a value that `to_text` accepts. Expanding the conversions in each instantiation of
/// `concat` would more than double the host code and its compile time.
class TextArgument {
 public:
  template <class T>
  explicit TextArgument(const T& value)
      : value_(static_cast<const void*>(&value)),
        format_([](const void* erased) { return to_text(*static_cast<const T*>(erased)); }) {}
  explicit TextArgument(const char* text) : value_(text), format_(format_c_string) {}

  [[nodiscard]] std::string format() const { return format_(value_); }

 private:
  static std::string format_c_string(const void* text);

  const void* value_;
  std::string (*format_)(const void*);
};

std::string concat_arguments(std::initializer_list<TextArgument> arguments);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return concat_arguments({TextArgument(parts)...});
}

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <class Error = std::invalid_argument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail<Error>(parts...);
}

}  // namespace tilewright
