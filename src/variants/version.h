#pragma once

#include <algorithm>
#include <charconv>
#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace tilewright::variants {

struct Version {
  int major = 0;
  int minor = 0;

  auto operator<=>(const Version&) const = default;

  /// The rule of CUDA and ROCm, and of NVIDIA's machine code.
  [[nodiscard]] bool runs_on(Version system) const { return major == system.major && minor <= system.minor; }
  [[nodiscard]] std::string text() const { return std::to_string(major) + "." + std::to_string(minor); }
};

inline std::optional<int> parse_number(std::string_view digits) {
  int number = 0;
  const char* begin = std::to_address(digits.begin());
  const auto [end, error] = std::from_chars(begin, begin + digits.size(), number);
  const bool whole = error == std::errc() && end == begin + digits.size() && !digits.starts_with('-');
  return whole ? std::optional(number) : std::nullopt;
}

inline std::optional<Version> parse_version(std::string_view major, std::string_view minor) {
  const auto first = parse_number(major), second = parse_number(minor);
  return first && second ? std::optional(Version{*first, *second}) : std::nullopt;
}

/// Exactly "major.minor".
inline std::optional<Version> parse_dotted(std::string_view text) {
  const size_t dot = text.find('.');
  return dot == std::string_view::npos ? std::nullopt : parse_version(text.substr(0, dot), text.substr(dot + 1));
}

/// Takes "major.minor" from the front of `text`, which keeps the rest.
inline std::optional<Version> take_dotted(std::string_view& text) {
  const size_t end = std::min(text.size(), text.find_first_not_of("0123456789", text.find('.') + 1));
  const auto version = parse_dotted(text.substr(0, end));
  text.remove_prefix(end);
  return version;
}

}  // namespace tilewright::variants
