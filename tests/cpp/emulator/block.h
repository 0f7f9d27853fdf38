#pragma once

#include "emulator/device/emulator/machine.h"
#include "gpu/runtime/device.h"

namespace tilewright::emulator {

struct Card {
  int wave_size;
  /// Its matrix instructions swap two lanes' results, as a mistaken layout would.
  bool faulty;
  /// Only those for FP8 do.
  bool faulty_fp8;
  /// Its kernels tell of their accesses, and a race is an error.
  bool watched;
};

/// Runs the blocks one after another, each thread as a fiber. Throws if the kernel does what a card would not allow.
/// Launches take turns, as they do on one stream.
void run_blocks(const tw::emulator::Entry& entry, const gpu::Launch& launch, const Card& card);

}  // namespace tilewright::emulator
