// Hopper's asynchronous instructions. Shared memory is named by its 32-bit address.
#pragma once

#include "dialect/dialect.h"

namespace tw::hopper {

/// Gives each thread of the warpgroup this many registers. A kernel's roles must be the branches of one `if`.
template <int Count>
TW_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
TW_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

TW_DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

TW_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// The phase then also waits for this many bytes of `tma_load`.
TW_DEVICE void barrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

TW_DEVICE void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Arrives once this thread's `copy_async`s have landed.
TW_DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Returns once the phase of this parity is complete. Parity 1 passes at once on a new barrier.
TW_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

/// Barrier 0 is `sync_block`'s.
TW_DEVICE void named_sync(uint32_t id, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TW_DEVICE void named_arrive(uint32_t id, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Orders this thread's ordinary writes to shared memory before later TMA and wgmma accesses.
TW_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TW_DEVICE void tma_load(uint32_t to, const void* map, uint32_t barrier, int column, int row, int head, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(to),
      "l"(map), "r"(barrier), "r"(column), "r"(row), "r"(head), "r"(batch)
      : "memory");
}

/// The inverse of ldmatrix.
TW_DEVICE void store_matrices(uint32_t row, const PackedTile& tile) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(tile.x[0]),
               "r"(tile.x[1]), "r"(tile.x[2]), "r"(tile.x[3])
               : "memory");
}

/// `sums` is in global memory and aligned to 16 bytes.
TW_DEVICE void atomic_add_four(float* sums, const float* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(sums)), "f"(x[0]),
               "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

TW_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TW_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Says that the products up to the next commit are thrown away, so that their operands may be changing. The card does
/// nothing about it; the emulator makes them NaN.
TW_DEVICE void wgmma_discard_if(bool /*condition*/) {}

template <int Pending>
TW_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of a register across a begin or a wait.
TW_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
TW_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// clang-format off
#define TW_TILE(n) "+f"(d[n].x[0]), "+f"(d[n].x[1]), "+f"(d[n].x[2]), "+f"(d[n].x[3]), \
                   "+f"(d[n].x[4]), "+f"(d[n].x[5]), "+f"(d[n].x[6]), "+f"(d[n].x[7])
#define TW_SUMS_64 TW_TILE(0), TW_TILE(1), TW_TILE(2), TW_TILE(3)
#define TW_SUMS_128 TW_SUMS_64, TW_TILE(4), TW_TILE(5), TW_TILE(6), TW_TILE(7)
#define TW_SUMS_192 TW_SUMS_128, TW_TILE(8), TW_TILE(9), TW_TILE(10), TW_TILE(11)
#define TW_NAMES_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TW_NAMES_128 TW_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                     "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TW_NAMES_192 TW_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
                     "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TW_WGMMA_AS(depth, type, n, flag, operands, ...)                                                   \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n depth \
               ".f32." type "." type " {" TW_NAMES_##n "}, " operands ";}" : TW_SUMS_##n : __VA_ARGS__)
#define TW_WGMMA(...)                    \
  if constexpr (kSame<T, BFloat16>) {    \
    TW_WGMMA_AS("k16", "bf16", __VA_ARGS__); \
  } else {                               \
    TW_WGMMA_AS("k16", "f16", __VA_ARGS__);  \
  }
// clang-format on

/// The warpgroup starts D[64][Columns] = A[64][16] B[16][Columns], plus D if `add`. Each wave's 16 rows of D are a row
/// of Tiles. A and B are descriptors; the rows in memory of one that is DepthMajor follow each other along the depth.
template <class T, int Columns, bool LeftDepthMajor, bool RightDepthMajor = LeftDepthMajor>
TW_DEVICE void wgmma(Tile* d, uint64_t a, uint64_t b, int add) {
#define TW_INPUTS "l"(a), "l"(b), "r"(add), "n"(LeftDepthMajor ? 1 : 0), "n"(RightDepthMajor ? 1 : 0)
  if constexpr (Columns == 64) {
    TW_WGMMA(64, "%34", "%32, %33, add, 1, 1, %35, %36", TW_INPUTS)
  } else if constexpr (Columns == 128) {
    TW_WGMMA(128, "%66", "%64, %65, add, 1, 1, %67, %68", TW_INPUTS)
  } else {
    TW_WGMMA(192, "%98", "%96, %97, add, 1, 1, %99, %100", TW_INPUTS)
  }
#undef TW_INPUTS
}

/// The same with A in registers, and always adding.
template <class T, int Columns, bool RightDepthMajor = true>
TW_DEVICE void wgmma(Tile* d, const PackedTile& a, uint64_t b) {
#define TW_INPUTS "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b), "n"(RightDepthMajor ? 1 : 0)
  if constexpr (Columns == 64) {
    TW_WGMMA(64, "1", "{%32, %33, %34, %35}, %36, add, 1, 1, %37", TW_INPUTS)
  } else {
    TW_WGMMA(128, "1", "{%64, %65, %66, %67}, %68, add, 1, 1, %69", TW_INPUTS)
  }
#undef TW_INPUTS
}

/// For 128 columns and 32 depths of e4m3, which run along both operands' rows.
TW_DEVICE void wgmma_e4m3(Tile* d, uint64_t a, uint64_t b, int add) {
  TW_WGMMA_AS("k32", "e4m3", 128, "%66", "%64, %65, add, 1, 1", "l"(a), "l"(b), "r"(add));
}

#undef TW_WGMMA
#undef TW_WGMMA_AS
#undef TW_NAMES_192
#undef TW_NAMES_128
#undef TW_NAMES_64
#undef TW_SUMS_192
#undef TW_SUMS_128
#undef TW_SUMS_64
#undef TW_TILE

}  // namespace tw::hopper
