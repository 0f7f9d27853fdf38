// Intel's cards take at most 2048 bytes of arguments. A longer argument is split: its head goes by value, and a small
// kernel first stores the rest in device memory. The host includes this file too.
#pragma once

namespace tw {

struct ArgumentPiece {
  static constexpr int kWords = 496;

  uint64_t rest;  ///< An address: where the rest is, or for `store_piece` where these words go.
  uint32_t words[kWords];
};

}  // namespace tw
