#include "emulator/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

// The switch saves the registers that a call preserves on the stack that it leaves.
#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl tilewright_switch_fiber
  .hidden tilewright_switch_fiber
tilewright_switch_fiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
constexpr int kFrameWords = 8, kReturnWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl tilewright_switch_fiber
  .hidden tilewright_switch_fiber
  .balign 4
  .macro tilewright_registers move
  \move x19, x20, [sp]
  \move x21, x22, [sp, 16]
  \move x23, x24, [sp, 32]
  \move x25, x26, [sp, 48]
  \move x27, x28, [sp, 64]
  \move x29, x30, [sp, 80]
  \move d8, d9, [sp, 96]
  \move d10, d11, [sp, 112]
  \move d12, d13, [sp, 128]
  \move d14, d15, [sp, 144]
  .endm
tilewright_switch_fiber:
  sub sp, sp, 160
  tilewright_registers stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  tilewright_registers ldp
  add sp, sp, 160
  ret
  .popsection
)");
constexpr int kFrameWords = 20, kReturnWord = 11;
#else
#error "The emulator runs on x86-64 and AArch64"
#endif

namespace tilewright::emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

}  // namespace

FiberStack::FiberStack()
    : memory_(
          static_cast<char*>(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (memory_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory_, kGuardBytes, PROT_NONE);
}

FiberStack::~FiberStack() { munmap(memory_, kStackBytes); }

bool FiberStack::holds(const void* address) const { return address >= memory_ && address < memory_ + kStackBytes; }

void* FiberStack::start(void (*run)()) const {
  // Stacks that all began at the same offset would compete for the same cache sets.
  const size_t stagger = reinterpret_cast<uintptr_t>(memory_) / kStackBytes % 64 * 320;
  auto* frame = reinterpret_cast<uintptr_t*>(memory_ + kStackBytes - stagger) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kReturnWord] = reinterpret_cast<uintptr_t>(run);
  return frame;
}

}  // namespace tilewright::emulator
