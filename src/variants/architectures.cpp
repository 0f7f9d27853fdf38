#include "variants/architectures.h"

#include "variants/version.h"

namespace tilewright::variants {
namespace {

std::optional<bool> nvidia_covers(std::string_view entry, Version card) {
  const auto built = take_dotted(entry);
  if (!built) return std::nullopt;
  if (entry == "+PTX") return *built <= card;
  // Even as PTX, "a" code is for one card and "f" code for one family.
  if (entry.ends_with("+PTX")) entry.remove_suffix(4);
  if (entry == "a") return *built == card;
  if (entry.empty() || entry == "f") return built->runs_on(card);
  return std::nullopt;
}

std::optional<bool> amd_covers(std::string_view entry, std::string_view card) {
  const auto without_features = [](std::string_view target) { return target.substr(0, target.find(':')); };
  return entry.starts_with("gfx") ? std::optional(without_features(entry) == without_features(card)) : std::nullopt;
}

}  // namespace

bool is_gpu_name(std::string_view gpu) { return gpu.starts_with("gfx") || parse_dotted(gpu).has_value(); }

bool covers(std::span<const std::string> architectures, std::string_view gpu) {
  const auto capability = parse_dotted(gpu);
  bool restricted = false;
  for (const std::string& entry : architectures) {
    const auto verdict = capability ? nvidia_covers(entry, *capability) : amd_covers(entry, gpu);
    if (verdict.value_or(false)) return true;
    restricted |= verdict.has_value();
  }
  return !restricted;
}

}  // namespace tilewright::variants
