// The behaviour that the mocks of CUDA and HIP share. Functions return a status, which is 0 for success.
#pragma once

#include <array>
#include <deque>
#include <utility>

#include "gpu/mock/state.h"

namespace tilewright::test::mock {

inline constexpr int kInvalid = 1, kWrongDevice = 201, kCapturing = 900;
inline constexpr uintptr_t kOwnStream = 99;

inline MockState state;  // NOLINT(bugprone-throwing-static-initialization)

struct Function {
  std::string name;
  int device;
  int most_shared_bytes;
};

/// For calls that would spoil a capture.
inline int unsafe_call() {
  if (state.current_device < 0) return kWrongDevice;
  return state.capturing && !state.relaxed ? kCapturing : 0;
}

inline int record(const std::string& work, const void* stream) {
  if (state.current_device < 0) return kWrongDevice;
  state.queued.push_back(work + " on device " + std::to_string(state.current_device) + ", stream " +
                         std::to_string(reinterpret_cast<uintptr_t>(stream)));
  return 0;
}

inline int load_module(const void* image) {
  return std::string_view(static_cast<const char*>(image), 4) == "\177ELF" ? unsafe_call() : kInvalid;
}

inline Function* new_function(const char* name, int most_shared_bytes) {
  static std::deque<Function> functions;
  return &functions.emplace_back(Function{name, state.current_device, most_shared_bytes});
}

inline void* new_memory() {
  static std::deque<std::array<int32_t, 64>> blocks;
  blocks.emplace_back().fill(-1);
  return blocks.back().data();
}

/// A stream that waits for the default stream would be refused during a capture.
inline int create_stream(void*& stream, bool non_blocking) {
  stream = reinterpret_cast<void*>(kOwnStream);  // NOLINT(performance-no-int-to-ptr)
  ++state.own_streams;
  return non_blocking ? unsafe_call() : kInvalid;
}

inline int launch(const void* handle, unsigned blocks, unsigned threads, unsigned shared_bytes, void* stream,
                  void** arguments) {
  const auto& function = *static_cast<const Function*>(handle);
  if (function.device != state.current_device) return kWrongDevice;
  if (static_cast<int>(shared_bytes) > function.most_shared_bytes || state.launches_fail) return kInvalid;
  // Every kernel here takes a pointer to four words, and 1 in each is also how the self-test passes.
  for (int n = 0; n < 4; ++n) (*static_cast<int32_t**>(arguments[0]))[n] = 1;
  return record(function.name + " " + std::to_string(blocks) + "x" + std::to_string(threads), stream);
}

}  // namespace tilewright::test::mock
