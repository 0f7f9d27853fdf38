// Takes the place of the file of this name when a kernel is built for the emulator.
#pragma once

#include "emulator/lane.h"

namespace tw {

inline constexpr int kWaveSize = TW_WAVE_SIZE;

namespace native {

inline void dpas_bf16(float* d, const void* a, const void* b) { execute(emulator::Instruction::DpasBf16, a, b, d); }
inline void dpas_f16(float* d, const void* a, const void* b) { execute(emulator::Instruction::DpasF16, a, b, d); }
inline void dpas_tf32(float* d, const void* a, const void* b) { execute(emulator::Instruction::DpasTf32, a, b, d); }

}  // namespace native
}  // namespace tw
