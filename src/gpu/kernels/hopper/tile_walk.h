// How a producing wave finds the tiles that attention must visit, and tells the consumers.
#pragma once

#include "attention/tile_set.h"

namespace tw::hopper {

/// A tile's number and what is known of it, in one word. Negative for none.
struct TileNote {
  int word;

  [[nodiscard]] TW_DEVICE bool exists() const { return word >= 0; }
  [[nodiscard]] TW_DEVICE int tile() const { return word >> 2; }
  [[nodiscard]] TW_DEVICE bool partial() const { return (word & 1) != 0; }
  [[nodiscard]] TW_DEVICE bool last() const { return (word & 2) != 0; }
  [[nodiscard]] TW_DEVICE TileNote renumbered(int number) const { return {number << 2 | (word & 3)}; }
  [[nodiscard]] TW_DEVICE TileNote followed_by(TileNote next) const { return {word | (next.exists() ? 0 : 2)}; }
};

/// The producing wave's walk over the tiles that may hold a visible pair. It judges 32 at a time.
class TileWalk {
 public:
  TW_DEVICE explicit TileWalk(int tiles) : tiles_(tiles) {}

  template <class Judge>
  TW_DEVICE TileNote next(Judge verdict_on) {
    TW_NO_UNROLL
    while (visible_ == 0) {
      if (first_ + kWaveSize >= tiles_) return {-1};
      first_ += kWaveSize;
      const Verdict verdict = verdict_on(minimum(first_ + lane_index(), tiles_ - 1));
      visible_ = ballot(first_ + lane_index() < tiles_ && verdict.may_be_visible);
      partial_ = ballot(!verdict.all_visible);
    }
    const int n = count_trailing_zeros(visible_);
    visible_ &= visible_ - 1;
    return {(first_ + n) << 2 | static_cast<int>(partial_ >> n & 1)};
  }

 private:
  int tiles_;
  int first_ = -kWaveSize;
  uint32_t visible_ = 0;
  uint32_t partial_ = 0;
};

}  // namespace tw::hopper
