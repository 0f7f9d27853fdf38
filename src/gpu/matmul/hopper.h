// When and how Hopper's kernel takes a product.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "gpu/matmul/call.h"

namespace tilewright::gpu {

/// Why it cannot take this product, or nothing if it can.
std::optional<std::string_view> hopper_obstacle(const MatmulCall& call, const matmul::Product& product);
bool hopper_takes(const MatmulCall& call, const tw::OuterProductArguments& a);

/// These fill in the arguments' groups, grid and dots.
void multiply_on_hopper(MatmulCall& call, const matmul::Product& product, tw::ProductArguments& a);
void sum_outer_products_on_hopper(MatmulCall& call, tw::OuterProductArguments& a);

std::string explain_hopper(const MatmulCall& call, const matmul::Product& product);

}  // namespace tilewright::gpu
