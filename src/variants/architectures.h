#pragma once

#include <span>
#include <string>
#include <string_view>

namespace tilewright::variants {

/// Whether `gpu` is a compute capability or an AMD target.
bool is_gpu_name(std::string_view gpu);

/// Entries that are not of the card's vendor say nothing about it, so a list of only those excludes no card.
bool covers(std::span<const std::string> architectures, std::string_view gpu);

}  // namespace tilewright::variants
