// AMX, with every tile 16 rows of 64 bytes.
//
// These are not the compilers' intrinsics, since GCC's do not tell the optimiser which memory they touch.
#pragma once

/// While it lives. Other libraries on this thread shape the tiles otherwise, so no configuration is kept.
struct ConfiguredTiles {
  ConfiguredTiles() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~ConfiguredTiles() { asm volatile("tilerelease"); }
  ConfiguredTiles(const ConfiguredTiles&) = delete;
  ConfiguredTiles& operator=(const ConfiguredTiles&) = delete;
};

template <int Tile>
TILEWRIGHT_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

/// Strides count elements of 4 bytes.
template <int Tile>
TILEWRIGHT_INLINE void load_tile(const uint32_t* from, ptrdiff_t stride) {
  asm volatile("tileloadd (%1,%2,4), %%tmm%c0" ::"i"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
TILEWRIGHT_INLINE void store_tile(float* to, ptrdiff_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(Tile), "r"(to), "r"(stride) : "memory");
}

/// C[m][n] += A[m][k] B[k][n], on words of two bf16.
template <int C, int A, int B>
TILEWRIGHT_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}
