// See intel_arguments.h.
#include "dialect/instructions.h"

namespace tw {

TW_KERNEL(store_piece, 32, 1)(const ArgumentPiece piece) {
  if (thread_index() != 0) return;
  __builtin_memcpy(reinterpret_cast<uint64_t*>(piece.rest), piece.words, sizeof(piece.words));
}

}  // namespace tw
