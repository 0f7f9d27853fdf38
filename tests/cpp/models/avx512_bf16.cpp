#include "cpu/isa/prelude.h"

namespace tilewright::cpu::avx512_bf16_model {

inline constexpr std::string_view kName = "avx512-bf16-model";
using Real = float;

// clang-format off
#include "avx512.h"
#include "avx512_bf16.h"
#include "cpu/simd/vector.h"
#include "cpu/simd/partial.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/bf16_products.h"
#include "kernels/table.h"
// clang-format on

}  // namespace tilewright::cpu::avx512_bf16_model
