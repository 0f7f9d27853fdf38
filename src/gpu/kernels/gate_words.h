// A gate's run-time numbers, as part of a kernel's argument. The host includes this file too.
#pragma once

namespace tw {

struct GateWords {
  int64_t x[32];
};

}  // namespace tw
