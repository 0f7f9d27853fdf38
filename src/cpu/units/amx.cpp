#include <immintrin.h>

#include "cpu/units/prelude.h"

TILEWRIGHT_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace tilewright::cpu::amx {

using Real = float;

/// Consecutive words go to lanes [begin, end), and the others are zero. Reads nothing else.
TILEWRIGHT_INLINE Vector<uint32_t, 16> load_lanes(const uint32_t* from, int begin, int end) {
  const auto lanes = static_cast<__mmask16>((1U << end) - (1U << begin));
  return Vector<uint32_t, 16>(begin == 0 ? _mm512_maskz_loadu_epi32(lanes, from)
                                         : _mm512_maskz_expandloadu_epi32(lanes, from));
}

// clang-format off
#include "cpu/simd/avx512.h"
#include "cpu/simd/vector.h"
#include "cpu/units/update.h"
#include "cpu/units/amx_instructions.h"
#include "cpu/units/amx_product.h"
// clang-format on

}  // namespace tilewright::cpu::amx
TILEWRIGHT_TARGET_END

const tilewright::cpu::MatrixUnit tilewright::cpu::amx_unit = {"AMX", amx::kLanes, amx::multiply, amx::spin};
