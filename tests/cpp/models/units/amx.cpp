// A software model of the tile instructions, after Intel's description, under the real product.
#include "../amx.h"

#include <cstdlib>

#include "cpu/units/prelude.h"

namespace tilewright::cpu::amx_model {

using Real = float;
constexpr int kVectorBytes = 64;
constexpr int kPanelVectors = 4;

// clang-format off
#include "cpu/simd/vector.h"
#include "cpu/units/update.h"
// clang-format on

using Tiles = uint32_t[8][16][16];
thread_local Tiles* configured = nullptr;

/// The hardware faults on a tile that is not configured.
inline auto& rows_of(int tile) {
  if (configured == nullptr) std::abort();
  return (*configured)[tile];
}

struct ConfiguredTiles {
  ConfiguredTiles() { configured = &tiles; }
  ~ConfiguredTiles() { configured = nullptr; }
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ConfiguredTiles& operator=(const ConfiguredTiles&) = delete;

  mutable Tiles tiles = {};
};

template <int Tile>
void zero_tile() {
  std::memset(rows_of(Tile), 0, sizeof(rows_of(Tile)));
}

template <int Tile>
void load_tile(const uint32_t* from, ptrdiff_t stride) {
  for (int r = 0; r < 16; ++r) std::memcpy(rows_of(Tile)[r], from + r * stride, 64);
}

template <int Tile>
void store_tile(float* to, ptrdiff_t stride) {
  for (int r = 0; r < 16; ++r) std::memcpy(to + r * stride, rows_of(Tile)[r], 64);
}

inline float flushed(uint32_t bits) { return reinterpret<float>((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits); }

/// The even and the odd elements are summed apart, and then added to C. Subnormals count as zero.
[[gnu::noinline]] inline void multiply_tiles(int c, int a, int b) {
  float right[2][16][16];
  for (int at = 0; at < 256; ++at) {
    right[0][at / 16][at % 16] = flushed(rows_of(b)[at / 16][at % 16] << 16);
    right[1][at / 16][at % 16] = flushed(rows_of(b)[at / 16][at % 16] & 0xFFFF0000);
  }
  for (int m = 0; m < 16; ++m) {
    Reals even{}, odd{};
    for (int k = 0; const uint32_t left : rows_of(a)[m]) {
      even += flushed(left << 16) * load<Reals>(right[0][k]);
      odd += flushed(left & 0xFFFF0000) * load<Reals>(right[1][k++]);
    }
    const auto sums = reinterpret<Bits>(load<Reals>(rows_of(c)[m]) + (even + odd));
    for (int n = 0; n < 16; ++n) rows_of(c)[m][n] = reinterpret<uint32_t>(flushed(sums[n]));
  }
}

template <int C, int A, int B>
void multiply_tiles() {
  static_assert(C != A && C != B && A != B, "the hardware faults unless the tiles differ");
  multiply_tiles(C, A, B);
}

inline Bits load_lanes(const uint32_t* from, int begin, int end) {
  Bits lanes{};
  for (int lane = begin; lane < end; ++lane) lanes[lane] = *from++;
  return lanes;
}

#include "cpu/units/amx_product.h"

}  // namespace tilewright::cpu::amx_model

const tilewright::cpu::MatrixUnit tilewright::cpu::amx_model_unit = {"modelled AMX", amx_model::kLanes,
                                                                     amx_model::multiply, amx_model::spin};
