// The choice of how to read weights. A reader stands for one expert's matrix, and gives:
//
//   kFewRows             the most rows for which to stream it
//   pack(patch, panel)   a patch of up to kPanelLanes x kBlockDepth as [depth word][kPanelLanes], padded with zeros
//   copy(patch, strip)   if it is kAlongDepth, a patch as a strip, in the order of `step_of<kPerLane>`
//   memory_of(patch)     what those will read
//
// Codes are streamed by a CodeStream. A dense reader that is kAlongDepth is streamed in steps of kStepElements, each
// made of kPieces of kPieceWords vectors:
//
//   column(n)            with load(depth, piece, to), load_last(depth, piece, available, to) and prefetch(depth)
//   arrange(rows, ...)   activations in the order in which those loads give elements, padded to a step with zeros
#pragma once

/// Calls `visit(std::type_identity<Reader>)`.
template <class Visitor>
void visit_reader(const Weights& weights, const Visitor& visit) {
  visit_activations(weights.values.dtype, [&]<class T>(T) {
    if (weights.along_depth()) return visit(std::type_identity<WeightsAlongDepth<T>>{});
    visit(std::type_identity<WeightsAcrossDepth<T>>{});
  });
}

inline int few_rows(const Weights& weights) {
  int rows = 0;
  if (weights.is_quantized()) {
    visit_codes(weights, [&]<class Codes>(std::type_identity<Codes>) {
      using Streamed = CodeStream<StepsOf<Codes>>;
      rows = Streamed::takes(weights) ? Streamed::kFewRows : 0;
      // A stream decodes again for every few rows, and multiplies bytes only as floats.
      if (kPack == 2 && suits_strips(weights, rows)) rows = std::min(rows, weights.is_packed() ? 9 : 4);
    });
    return rows;
  }
  visit_reader(weights, [&]<class Reader>(std::type_identity<Reader>) { rows = Reader::kFewRows; });
  return rows;
}

inline bool tries_integers(const Weights& weights, int rows) {
  bool tries = false;
  visit_codes(weights, [&]<class Codes>(std::type_identity<Codes>) {
    if constexpr (MultipliesIntegers<Codes>) tries = weights.is_quantized() && IntegerProduct<Codes>::takes(rows);
  });
  return tries;
}
