// What the tensor memory accelerator knows of a tensor. The host includes this file too, after <cstdint>.
#pragma once

namespace tw {

struct alignas(64) TensorMapWords {
  uint64_t opaque[16];
};

}  // namespace tw
