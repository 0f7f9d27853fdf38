// The scales and offsets of a lane's chunks. The four lanes of a row hold consecutive chunks. Those whose chunks are in
// one group share the work: each fetches for some of their columns, and the others get its factors by shuffles.
#pragma once

#include "quant/access.h"
#include "streaming/chunks.h"

namespace tw {

/// A lane has a chunk in each of `Runs` runs of 8 columns.
template <class C, int Runs, class Scale = typename C::Scale>
class ChunkScales {
  static constexpr int kDepth = ChunkPairs<C>::kDepth, kGroup = 1 << C::kGroupShift;
  static constexpr int kSharing = kGroup <= kDepth ? 1 : (kGroup == 2 * kDepth ? 2 : kRowLanes);
  static constexpr int kOwn = Runs / kSharing;

 public:
  /// How many groups a chunk meets.
  static constexpr int kSpans = kGroup < kDepth ? kDepth / kGroup : 1;

  struct Fetched {
    Scale scales[kOwn][kSpans], offsets[kOwn][kSpans];
  };

  template <class ColumnOf>
  TW_DEVICE ChunkScales(const CodeScales& format, int expert, ColumnOf column_of) : format_(format) {
    TW_UNROLL
    for (int n = 0; n < kOwn; ++n) {
      const uint32_t row = static_cast<uint32_t>(column_of(n * kSharing + row_part() % kSharing)) / format.block_rows;
      scales_[n] = &element_of<const char>(format.scales, expert, row, 0);
      if constexpr (C::kHasOffsets) offsets_[n] = &element_of<const char>(format.offsets, expert, row, 0);
    }
  }

  TW_DEVICE void fetch(Fetched& to, uint32_t chunk) const {
    TW_UNROLL
    for (int n = 0; n < kOwn * kSpans; ++n) {
      const uint32_t group = (chunk * kDepth >> C::kGroupShift) + n % kSpans;
      const auto read = [&](const char* row, const Strided& all) {
        return *reinterpret_cast<const Scale*>(row + group * all.step);
      };
      to.scales[n / kSpans][n % kSpans] = read(scales_[n / kSpans], format_.scales);
      if constexpr (C::kHasOffsets) to.offsets[n / kSpans][n % kSpans] = read(offsets_[n / kSpans], format_.offsets);
    }
  }

  /// The whole wave calls this.
  static TW_DEVICE typename Decoder<C>::Factor factor(const Fetched& from, int run, int span) {
    const auto own = Decoder<C>::factor(to_float(from.scales[run / kSharing][span]),
                                        C::kHasOffsets ? to_float(from.offsets[run / kSharing][span]) : 0);
    return kSharing == 1 ? own : shuffle(own, lane_index() / kSharing * kSharing + run % kSharing);
  }

 private:
  const CodeScales& format_;
  const char* scales_[kOwn];
  const char* offsets_[kOwn];
};

template <class C, int Runs>
class ChunkScales<C, Runs, void> {
 public:
  static constexpr int kSpans = 1;

  struct Fetched {};

  template <class ColumnOf>
  TW_DEVICE ChunkScales(const CodeScales&, int, ColumnOf) {}

  TW_DEVICE void fetch(Fetched&, uint32_t) const {}
  static TW_DEVICE typename Decoder<C>::Factor factor(const Fetched&, int, int) { return Decoder<C>::factor(1, 0); }
};

}  // namespace tw
