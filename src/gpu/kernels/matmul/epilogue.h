// What becomes of a product's sums: see matmul::Epilogue on the host. A wave finishes a strip of 16 rows and up to 64
// columns at a time. Sums pass through its own shared memory, so that each lane gets whole runs to load and store.
#pragma once

#include "matmul/runs.h"

namespace tw {

template <class C>
inline constexpr bool kPairsColumns = C::kEpilogue == kGate && C::kLayout != kSingle;

/// With kGate and kConcatenated, the first half of a strip's columns are the gate's first inputs, and the rest its
/// second.
struct Strip {
  int expert;
  int first;  ///< The sorted position of its first row
  int rows;   ///< How many exist from there on; may be more than 16
  const Slot* slots;
  int column;  ///< Its first, counted as ProductArguments::columns is
};

template <int N>
struct StagedSums {
  static constexpr int kWidth = N * kTileSize;
  static constexpr int kStride = kWidth + kStagingPadding;
  static constexpr int kFloats = kTileSize * kStride;

  float* data;

  TW_DEVICE StagedSums(const Tile (&sums)[N], float* staging) : data(staging) {
    constexpr int kRun = kColumnRun < 4 ? kColumnRun : 4;
    sync_wave();
    TW_UNROLL
    for (int n = 0; n < N; ++n) {
      TW_UNROLL
      for (int e = 0; e < kTileElements; e += kRun) {
        Run<float, kRun> run;
        TW_UNROLL
        for (int k = 0; k < kRun; ++k) run.x[k] = sums[n].x[e + k];
        *reinterpret_cast<Run<float, kRun>*>(data + tile_row(row_slot(e)) * kStride + n * kTileSize + tile_column(e)) =
            run;
      }
    }
    sync_wave();
  }

  [[nodiscard]] TW_DEVICE Floats run(int row, int column) const {
    return *reinterpret_cast<const Floats*>(data + row % kTileSize * kStride + column);
  }
};

/// `Across` lanes share each row, and the wave goes down a strip in passes.
template <int Across>
struct StripLanes {
  static_assert(kWaveSize % Across == 0);
  static constexpr int kDown = kWaveSize / Across;
  static constexpr int kPasses = (kTileSize + kDown - 1) / kDown;

  static TW_DEVICE int column() { return lane_index() % Across * kRunLength; }
  static TW_DEVICE int row(int pass) { return pass * kDown + lane_index() / Across; }
};

/// Where the inputs of a run of gates lie: in one run or two.
template <GateLayout Layout>
struct GateInputs {
  static constexpr int kRuns = Layout == kSingle ? 1 : 2;

  Floats runs[kRuns];

  static TW_DEVICE int column(int first, int run, int gates) {
    return Layout == kInterleaved ? 2 * first + run * kRunLength : first + run * gates;
  }
  static TW_DEVICE int available(int first, int run, int gates) {
    return Layout == kInterleaved ? 2 * (gates - first) - run * kRunLength : gates - first;
  }
  /// Input 0 or 1 of gate n.
  TW_DEVICE float& at(int n, int input) {
    const int index = Layout == kInterleaved ? 2 * n + input : (Layout == kSingle ? n : n + input * kRunLength);
    return runs[index / kRunLength].x[index % kRunLength];
  }
};

template <class C, int N>
TW_DEVICE void finish_forward(const ProductArguments& a, const Strip& strip, const Tile (&sums)[N], float* staging) {
  using Inputs = GateInputs<kPairsColumns<C> ? C::kLayout : kSingle>;
  constexpr int kResults = N * kTileSize / Inputs::kRuns;
  using Lanes = StripLanes<kResults / kRunLength>;
  const int first = strip.column + Lanes::column();
  Inputs bias;
  TW_UNROLL
  for (int run = 0; run < Inputs::kRuns; ++run) {
    const int available = a.bias.data != nullptr ? Inputs::available(first, run, a.columns) : 0;
    const char* row = a.bias.data + strip.expert * a.bias.row_step;
    bias.runs[run] = widen<C>(load_stored<C>(row, Inputs::column(first, run, a.columns), available));
  }
  const StagedSums<N> staged(sums, staging);
  TW_UNROLL
  for (int pass = 0; pass < Lanes::kPasses; ++pass) {
    const int row = Lanes::row(pass);
    if (row >= minimum(strip.rows, kTileSize)) continue;
    const Slot slot = strip.slots[row];
    Inputs values = bias;
    TW_UNROLL
    for (int run = 0; run < Inputs::kRuns; ++run) {
      add_scaled(values.runs[run], staged.run(row, Inputs::column(Lanes::column(), run, kResults)), 1);
      if (C::kEpilogue != kGate || a.before_gate.data == nullptr) continue;
      store_floats<C>(row_of(a.before_gate, strip.first + row, slot), Inputs::column(first, run, a.columns),
                      Inputs::available(first, run, a.columns), values.runs[run]);
    }
    const float weight = a.weighted != 0 ? slot.weight : 1;
    Floats results;
    TW_UNROLL
    for (int n = 0; n < kRunLength; ++n) {
      if constexpr (C::kEpilogue == kGate) {
        results.x[n] = gate_value<typename C::Gate>(a.gate, values.at(n, 0), values.at(n, 1)) * weight;
      } else {
        results.x[n] = values.at(n, 0) * weight;
      }
    }
    store_floats<C>(row_of(a.out, strip.first + row, slot), first, a.columns - first, results);
  }
}

template <class C, int N>
TW_DEVICE void finish_backward(const ProductArguments& a, const Strip& strip, const Tile (&sums)[N], float* staging) {
  using Inputs = GateInputs<C::kLayout>;
  constexpr int kAcross = N * kTileSize / kRunLength;
  using Lanes = StripLanes<kAcross>;
  const int first = strip.column + Lanes::column();
  const int rows = minimum(strip.rows, kTileSize);
  // All loads start before any store, so that they overlap.
  StoredRun<C> saved[Lanes::kPasses][Inputs::kRuns];
  TW_UNROLL
  for (int pass = 0; pass < Lanes::kPasses; ++pass) {
    const int row = minimum(Lanes::row(pass), rows - 1);
    TW_UNROLL
    for (int run = 0; run < Inputs::kRuns; ++run) {
      saved[pass][run] =
          load_stored<C>(row_of(a.before_gate, strip.first + row, strip.slots[row]),
                         Inputs::column(first, run, a.columns), Inputs::available(first, run, a.columns));
    }
  }
  const StagedSums<N> staged(sums, staging);
  TW_UNROLL
  for (int pass = 0; pass < Lanes::kPasses; ++pass) {
    const int row = Lanes::row(pass);
    const Slot slot = strip.slots[minimum(row, rows - 1)];
    const Floats upstream = staged.run(row, Lanes::column());
    Inputs values;
    Floats gated;
    float dot = 0;
    TW_UNROLL
    for (int run = 0; run < Inputs::kRuns; ++run) values.runs[run] = widen<C>(saved[pass][run]);
    TW_UNROLL
    for (int n = 0; n < kRunLength; ++n) {
      const GateSlopes slopes = gate_slopes<typename C::Gate>(a.gate, values.at(n, 0), values.at(n, 1));
      const float weighted = upstream.x[n] * slot.weight;
      if ((C::kAligned ? 0 : n) < a.columns - first) dot = fma(upstream.x[n], slopes.value, dot);
      gated.x[n] = slopes.value * slot.weight;
      values.at(n, 1) = weighted * slopes.by_up;
      values.at(n, 0) = weighted * slopes.by_gate;
    }
    dot = sum_lanes<kAcross>(dot);
    if (row >= rows) continue;
    if (a.dots != nullptr && Lanes::column() == 0) a.dots[int64_t{slot.pair} * a.parts + first / (N * kTileSize)] = dot;
    if (a.gated.data != nullptr)
      store_floats<C>(row_of(a.gated, strip.first + row, slot), first, a.columns - first, gated);
    TW_UNROLL
    for (int run = 0; run < Inputs::kRuns; ++run) {
      if (a.out.data == nullptr) continue;
      store_floats<C>(row_of(a.out, strip.first + row, slot), Inputs::column(first, run, a.columns),
                      Inputs::available(first, run, a.columns), values.runs[run]);
    }
  }
}

/// The whole wave calls this. `staging` is StagedSums<N>::kFloats of shared memory that is the wave's own.
template <class C, int N>
TW_DEVICE void finish_strip(const ProductArguments& a, const Strip& strip, const Tile (&sums)[N], float* staging) {
  if (strip.rows <= 0 || strip.column >= a.columns) return;
  if constexpr (C::kEpilogue == kGateGradient) {
    finish_backward<C>(a, strip, sums, staging);
  } else {
    finish_forward<C>(a, strip, sums, staging);
  }
}

/// The same for a strip of a sum of outer products, which is only stored.
template <class C, int N>
TW_DEVICE void store_strip(const WeightMatrices& out, int expert, int first_row, int first_column,
                           const Tile (&sums)[N], float* staging) {
  using Lanes = StripLanes<N * kTileSize / kRunLength>;
  const StagedSums<N> staged(sums, staging);
  const int column = first_column + Lanes::column();
  TW_UNROLL
  for (int pass = 0; pass < Lanes::kPasses; ++pass) {
    const int row = Lanes::row(pass);
    if (row >= minimum(out.columns - first_row, kTileSize)) continue;
    store_floats<C>(out.data + expert * out.expert_step + (first_row + row) * out.step, column, out.depth - column,
                    staged.run(row, Lanes::column()));
  }
}

}  // namespace tw
