#include "core/error.h"

#include <array>
// Each file that formats costs seconds of build time, so only this one does.
#include <format>
#include <ranges>
#include <utility>
#include <vector>

namespace tilewright {

std::string to_text(DType dtype) {
  static constexpr std::array kNames = {
      "bool",        "uint8",   "int8",     "int16",   "int32",  "int64", "float8_e4m3fn", "float8_e4m3fnuz",
      "float8_e5m2", "float16", "bfloat16", "float32", "float64"};
  return kNames.at(std::to_underlying(dtype));
}

std::string to_text(Device device) { return device.type == DeviceType::Cpu ? "the CPU" : concat("GPU ", device.index); }

std::string to_text(float number) { return std::format("{}", number); }

std::string to_text(double number) { return std::format("{}", number); }

std::string to_text(std::span<const int64_t> shape) {
  const auto sizes = shape | std::views::transform(to_text<int64_t>) | std::ranges::to<std::vector>();
  return std::format("[{}]", join(sizes, ","));
}

std::string TextArgument::format_c_string(const void* text) { return static_cast<const char*>(text); }

std::string concat_arguments(std::initializer_list<TextArgument> arguments) {
  std::string text;
  for (const TextArgument& argument : arguments) text += argument.format();
  return text;
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  return parts | std::views::join_with(separator) | std::ranges::to<std::string>();
}

}  // namespace tilewright
