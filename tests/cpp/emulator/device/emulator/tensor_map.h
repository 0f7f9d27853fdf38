// What an emulated tensor map holds, innermost dimension first. Both sides include this file.
#pragma once

namespace tw::emulator {

struct TensorMap {
  const char* data;
  long sizes[4];
  long steps[4];  ///< In bytes.
  int box[4];
  int swizzle_bytes;
};

}  // namespace tw::emulator
