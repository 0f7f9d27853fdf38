// AMD CDNA 2 to 4 and RDNA 3 and 4, as hipRTC or clang compiles them.
#pragma once

#define TW_DEVICE inline __attribute__((always_inline))
// A processor has four SIMD units, and the compiler counts waves per unit.
#define TW_KERNEL(name, threads, min_blocks)                                 \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), \
                            amdgpu_waves_per_eu(((threads) * (min_blocks) / tw::kWaveSize + 3) / 4))) void name
#define TW_GRID_CONSTANT
#define TW_UNROLL _Pragma("unroll")
#define TW_NO_UNROLL _Pragma("nounroll")

/// The accurate library function for float (32) or double (64).
#define TW_MATH_32(name) ::tw_##name##_f32
#define TW_MATH_64(name) ::tw_##name##_f64

// Which of the device library's functions hipRTC declares depends on its version. So these are compiler builtins where
// those exist, and otherwise declarations under names that no header uses.
#define TW_LIBRARY(name, suffix, T, ...) \
  __attribute__((device, const)) T tw_##name##_##suffix(__VA_ARGS__) asm("__ocml_" #name "_" #suffix);
#define TW_LIBRARY_UNARY(name) TW_LIBRARY(name, f32, float, float) TW_LIBRARY(name, f64, double, double)
#define TW_BUILTIN(name, suffix, builtin)                               \
  template <class... T>                                                 \
  __attribute__((device)) TW_DEVICE auto tw_##name##_##suffix(T... x) { \
    return builtin(x...);                                               \
  }
#define TW_BUILTIN_32(name) TW_BUILTIN(name, f32, __builtin_##name##f) TW_LIBRARY(name, f64, double, double)
#define TW_BUILTIN_32_64(name) TW_BUILTIN(name, f32, __builtin_##name##f) TW_BUILTIN(name, f64, __builtin_##name)
TW_BUILTIN_32(exp)
TW_BUILTIN_32(exp2)
TW_BUILTIN_32(log)
TW_BUILTIN_32(log2)
TW_BUILTIN_32_64(sqrt)
TW_BUILTIN_32_64(floor)
TW_BUILTIN_32_64(rint)
TW_BUILTIN_32_64(fabs)
TW_BUILTIN_32_64(fmax)
TW_BUILTIN_32_64(fma)
TW_LIBRARY_UNARY(sin)
TW_LIBRARY_UNARY(cos)
TW_LIBRARY_UNARY(tanh)
TW_LIBRARY_UNARY(erf)
TW_LIBRARY(pow, f32, float, float, float)
TW_LIBRARY(pow, f64, double, double, double)
#undef TW_BUILTIN_32_64
#undef TW_BUILTIN_32
#undef TW_BUILTIN
#undef TW_LIBRARY_UNARY
#undef TW_LIBRARY

extern __attribute__((shared, aligned(1024))) char tw_dynamic_shared[];

// Makes every later function a device function, as NVRTC's -default-device does.
#pragma clang force_cuda_host_device begin

namespace tw {

#ifdef TW_CDNA
inline constexpr int kWaveSize = 64;
TW_DEVICE uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
#else
inline constexpr int kWaveSize = 32;
TW_DEVICE uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
#endif

TW_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
TW_DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
TW_DEVICE char* shared_memory() { return tw_dynamic_shared; }

TW_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TW_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#define TW_ATOMIC(name, operation, T) \
  TW_DEVICE T name(T* place, T x) { return operation(place, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
TW_ATOMIC(atomic_add, __hip_atomic_fetch_add, float)
TW_ATOMIC(atomic_add, __hip_atomic_fetch_add, double)
TW_ATOMIC(atomic_add, __hip_atomic_fetch_add, int32_t)
TW_ATOMIC(atomic_add, __hip_atomic_fetch_add, uint64_t)
TW_ATOMIC(atomic_max, __hip_atomic_fetch_max, int32_t)
#undef TW_ATOMIC

TW_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TW_DEVICE float fast_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }

namespace native {

template <int Bytes>
TW_DEVICE void copy_bytes(void* to, const void* from) {
  __builtin_memcpy(to, from, Bytes);
}

TW_DEVICE uint32_t shuffle(uint32_t word, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, word); }
TW_DEVICE uint32_t shuffle_xor(uint32_t word, int bits) { return shuffle(word, thread_index() % kWaveSize ^ bits); }
TW_DEVICE uint32_t first_lane(uint32_t word) { return __builtin_amdgcn_readfirstlane(word); }

TW_DEVICE float widen_f16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));

TW_DEVICE uint32_t pack_f16(float low, float high) {
  return __builtin_bit_cast(uint32_t, Vector<_Float16, 2>{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

#if TW_ARCHITECTURE == 0x950
#define TW_NATIVE_BF16
TW_DEVICE uint32_t pack_bf16(float low, float high) {
  return __builtin_bit_cast(uint32_t, __builtin_convertvector(Vector<float, 2>{low, high}, Vector<__bf16, 2>));
}
#endif

template <class T>
TW_DEVICE T read_as(const void* from) {
  T value;
  copy_bytes<sizeof(T)>(&value, from);
  return value;
}

/// D = A B + D on 16 x 16 sums, of which a lane has `sums`. A and B are read as an Operand each.
#define TW_MATRIX_INSTRUCTION(name, builtin, sums, Operand, ...)                                               \
  TW_DEVICE void name(float* d, const uint32_t* a, const uint32_t* b) {                                        \
    const Vector<float, sums> result = __builtin_amdgcn_##builtin(                                             \
        read_as<Operand>(a), read_as<Operand>(b), read_as<Vector<float, sums>>(d) __VA_OPT__(, ) __VA_ARGS__); \
    copy_bytes<sizeof(result)>(d, &result);                                                                    \
  }

template <int Count>
using Shorts = Vector<short, Count>;
template <int Count>
using Halves = Vector<_Float16, Count>;
using FloatPair = Vector<float, 2>;
using IntPair = Vector<int, 2>;

#ifdef TW_CDNA
TW_MATRIX_INSTRUCTION(matrix_bf16, mfma_f32_16x16x16bf16_1k, 4, Shorts<4>, 0, 0, 0)
TW_MATRIX_INSTRUCTION(matrix_f16, mfma_f32_16x16x16f16, 4, Halves<4>, 0, 0, 0)
TW_MATRIX_INSTRUCTION(matrix_f32, mfma_f32_16x16x4f32, 4, float, 0, 0, 0)
#if TW_ARCHITECTURE == 0x942
TW_MATRIX_INSTRUCTION(matrix_tf32, mfma_f32_16x16x8_xf32, 4, FloatPair, 0, 0, 0)
#endif
#if TW_ARCHITECTURE >= 0x942
#define TW_FP8_PRODUCTS
TW_MATRIX_INSTRUCTION(matrix_e4m3, mfma_f32_16x16x32_fp8_fp8, 4, long, 0, 0, 0)
TW_MATRIX_INSTRUCTION(matrix_e4m3_e5m2, mfma_f32_16x16x32_fp8_bf8, 4, long, 0, 0, 0)
#endif
#elif TW_ARCHITECTURE < 0x1200
TW_MATRIX_INSTRUCTION(matrix_bf16, wmma_f32_16x16x16_bf16_w32, 8, Shorts<16>)
TW_MATRIX_INSTRUCTION(matrix_f16, wmma_f32_16x16x16_f16_w32, 8, Halves<16>)
#else
TW_MATRIX_INSTRUCTION(matrix_bf16, wmma_f32_16x16x16_bf16_w32_gfx12, 8, Shorts<8>)
TW_MATRIX_INSTRUCTION(matrix_f16, wmma_f32_16x16x16_f16_w32_gfx12, 8, Halves<8>)
#define TW_FP8_PRODUCTS
TW_MATRIX_INSTRUCTION(matrix_e4m3, wmma_f32_16x16x16_fp8_fp8_w32_gfx12, 8, IntPair)
TW_MATRIX_INSTRUCTION(matrix_e4m3_e5m2, wmma_f32_16x16x16_fp8_bf8_w32_gfx12, 8, IntPair)
#endif
#undef TW_MATRIX_INSTRUCTION

}  // namespace native
}  // namespace tw
