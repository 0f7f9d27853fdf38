// What the mock driver has been asked, and how it is to answer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tilewright::test {

/// It has two devices. Its calls fail as a driver's would on the wrong device, or during the capture of a graph.
struct MockState {
  int cuda_version = 90;
  std::string amd_architecture = "gfx942:sramecc+:xnack-";
  bool capturing = false;
  bool launches_fail = false;

  int current_device = -1;
  int contexts_started = 0;
  bool relaxed = false;
  int own_streams = 0;
  /// Work that was queued, such as "launch small on device 1, stream 5".
  std::vector<std::string> queued;
};

}  // namespace tilewright::test
