// What a kernel that was built for the host asks of the emulator. Both sides include this file.
#pragma once

namespace tw::emulator {

/// Instructions that a whole wave executes together.
enum class Instruction : unsigned char {
  SyncWave,
  Shuffle,
  Ballot,
  Ldmatrix,
  LdmatrixTransposed,
  MmaBf16,
  MmaF16,
  MmaTf32,
  MfmaBf16,
  MfmaF16,
  MfmaF32,
  MfmaXf32,
  Wmma11Bf16,
  Wmma11F16,
  Wmma12Bf16,
  Wmma12F16,
  DpasBf16,
  DpasF16,
  DpasTf32,
  // The FP8 products come last. Those with two formats name A's first.
  MmaE4m3,
  MmaE5m2E4m3,
  AdaMmaE4m3,
  AdaMmaE5m2E4m3,
  MfmaFnuz,
  MfmaE4m3,
  MfmaE4m3E5m2,
  Wmma12E4m3,
  Wmma12E4m3E5m2,
};

/// One lane's part in one of them.
struct Request {
  Instruction instruction;
  const void* a;
  const void* b;
  /// The result, which matrix instructions add to.
  void* c;
};

/// What the search for races must know.
enum class Event : unsigned char {
  Read,
  ProductRead,
  Write,
  TensorWrite,
  Atomic,
  // The rest name a barrier instead of data.
  Arrive,
  EndPhase,
  Pass,
  Fence,
};

struct Machine {
  int thread;
  int block;
  char* shared;
  /// These three return after other lanes have run.
  void (*execute)(const Request& request);
  void (*sync_block)();
  void (*pause)();
  /// `global` is null for zeros.
  void (*copy_async)(void* shared, const void* global);
  void (*commit_copies)();
  void (*wait_copies)(int pending);
  /// Ends the launch with an error.
  void (*fail)(const char* problem, const char* file, int line);
  /// Null unless the kernel is watched.
  void (*note)(Event event, const void* address, unsigned long bytes);
};

/// What a kernel's library exports as `tw_entry`.
struct Entry {
  void (*run)(const void* argument);
  unsigned long argument_bytes;
  Machine** machine;
};

}  // namespace tw::emulator
