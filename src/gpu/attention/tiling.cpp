#include "gpu/attention/tiling.h"

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "core/scalar.h"
#include "gpu/attention/call.h"

namespace tilewright::gpu {
namespace {

constexpr int kTile = 16;
/// Below this length, one head's queries cannot fill a block.
constexpr int64_t kShortQueries = 64;
/// A row of a piece of a wide head.
constexpr int kPieceBytes = 256;
/// A TileSet takes this for each wave's worth of verdicts.
constexpr int kVerdictGroupBytes = 16;
/// Tiles leave it at least the first, whatever the length, so that they never depend on that.
constexpr int kLeastTileSetBytes = 1024, kMostTileSetBytes = 4096;

int padded(int width) { return static_cast<int>(round_up(std::max(width, 1), kTile)); }

/// The least width in which a head takes no more parts than it would in `widest`.
int part_width(int width, int widest) { return padded(static_cast<int>(ceil_div(width, ceil_div(width, widest)))); }

/// Mirrors SharedRows.
int matrix_bytes(int rows, int width, int element_bytes) { return rows * (width * element_bytes + 16); }

void set_waves(const Properties& gpu, Tiling& tiling, int waves) {
  tiling.threads = waves * gpu.wave_size;
  tiling.block_rows = tiling.decodes ? kTile : waves * tiling.wave_tiles * kTile;
}

/// Mirrors the decoding kernel's KeyStream.
int decoding_bytes(const TilingRequest& request, const Tiling& tiling) {
  const int stage = matrix_bytes(kTile, tiling.head_size, request.stored_bytes) +
                    matrix_bytes(kTile, tiling.value_size, request.stored_bytes);
  const int widened = request.stored_bytes == request.element_bytes
                          ? 0
                          : matrix_bytes(kTile, std::max(tiling.head_size, tiling.value_size), request.element_bytes);
  return matrix_bytes(kTile, tiling.head_size, request.element_bytes) +
         tiling.stream_rows / kTile * (tiling.stages * stage + widened);
}

/// All of a kernel's shared memory but the TileSet of its keys.
int buffer_bytes(const Properties& gpu, const TilingRequest& request, const Tiling& tiling) {
  if (tiling.decodes) return decoding_bytes(request, tiling);
  const auto head_bytes = [&](int width) {
    return matrix_bytes(tiling.block_rows + tiling.stream_rows, std::min(width, tiling.piece_width),
                        request.element_bytes);
  };
  if (request.pass == Pass::Forward) {
    return head_bytes(tiling.head_size) + matrix_bytes(tiling.stream_rows, tiling.slice_width, request.element_bytes) +
           16;
  }
  const int steps = request.pass == Pass::KeyGradients ? tw::kStepsAtOnce / gpu.wave_size * kVerdictGroupBytes : 0;
  return head_bytes(tiling.head_size) + head_bytes(tiling.value_size) + 16 * tiling.stream_rows + steps;
}

bool fits(const Properties& gpu, const TilingRequest& request, const Tiling& tiling) {
  return buffer_bytes(gpu, request, tiling) + (request.pass == Pass::KeyGradients ? 0 : kLeastTileSetBytes) <=
         gpu.shared_bytes;
}

Tiling with_shared_memory(const Properties& gpu, const TilingRequest& request, Tiling tiling) {
  tiling.shared_bytes = buffer_bytes(gpu, request, tiling);
  if (request.pass == Pass::KeyGradients) return tiling;
  const int room = std::min(gpu.shared_bytes - tiling.shared_bytes, kMostTileSetBytes) / kVerdictGroupBytes;
  const int64_t groups = ceil_div(request.key_slots, int64_t{tiling.stream_rows} * gpu.wave_size);
  tiling.most_verdicts = groups > room ? room * gpu.wave_size : 0;
  tiling.shared_bytes += static_cast<int>(std::min<int64_t>(groups, room)) * kVerdictGroupBytes;
  return tiling;
}

/// Nothing if not even one wave's buffers fit.
std::optional<Tiling> fit_decoding(const Properties& gpu, const TilingRequest& request, Tiling tiling) {
  tiling.decodes = true;
  tiling.wave_tiles = 1;
  tiling.stages = request.stored_bytes != request.element_bytes ? 3 : 2;
  for (int waves = 4; waves > 0; waves /= 2) {
    set_waves(gpu, tiling, waves);
    tiling.stream_rows = waves * kTile;
    if (fits(gpu, request, tiling)) return tiling;
  }
  return std::nullopt;
}

/// Shrinks the tiles until they fit. Nothing if that leaves the block a single wave, which could hide no latency.
std::optional<Tiling> fit_blocks(const Properties& gpu, const TilingRequest& request, Tiling tiling) {
  for (int waves = 4; waves > 1;) {
    set_waves(gpu, tiling, waves);
    if (fits(gpu, request, tiling)) return tiling;
    int& size = tiling.wave_tiles > 1 ? tiling.wave_tiles
                                      : (tiling.stream_rows > kTile * waves / 2 ? tiling.stream_rows : waves);
    size /= 2;
  }
  return std::nullopt;
}

/// The largest tiles that the registers hold.
Tiling fit_registers(const Properties& gpu, const TilingRequest& request) {
  const Pass pass = request.pass;
  const bool single = request.element_bytes == 4;
  // RDNA has no more registers than NVIDIA's cards, but needs many more of them for its operands.
  // Intel's tiles take twice the registers.
  const bool cramped = gpu.dialect == Dialect::Rdna || gpu.dialect == Dialect::Intel;
  Tiling tiling{.head_size = padded(request.head_size), .value_size = padded(request.value_size)};
  tiling.piece_width = std::max(tiling.head_size, tiling.value_size);
  const int summed = pass == Pass::Forward
                         ? tiling.value_size
                         : std::max(tiling.head_size, pass == Pass::KeyGradients ? tiling.value_size : 0);
  // A lane's sums take at most 128 registers.
  const int widest =
      (pass == Pass::KeyGradients ? 128 : 256) / (single || cramped ? 2 : 1) * (gpu.dialect == Dialect::Cdna ? 2 : 1);
  tiling.slices = static_cast<int>(ceil_div(summed, widest));
  tiling.slice_width = part_width(summed, widest);
  tiling.block_heads = pass != Pass::KeyGradients && request.typical_queries < kShortQueries
                           ? static_cast<int>(std::max<int64_t>(1, request.group))
                           : 1;
  // Two tiles per wave halve the reads of shared memory, which are what limits these kernels.
  const bool roomy =
      !single && !cramped && pass != Pass::KeyGradients && tiling.slice_width <= (request.heavy_pairs ? 64 : 128);
  tiling.wave_tiles = roomy ? 2 : 1;
  const int summed_per_lane = tiling.slice_width * (pass == Pass::KeyGradients ? 2 : tiling.wave_tiles);
  const bool crowded =
      pass != Pass::Forward && summed_per_lane > (pass == Pass::QueryGradient || request.heavy_pairs ? 192 : 256);
  tiling.stream_rows = single || crowded || cramped ? 32 : 64;
  if (cramped && !single && (pass == Pass::KeyGradients || tiling.piece_width > 64)) tiling.stream_rows = kTile;
  return tiling;
}

}  // namespace

Tiling portable_tiling(const Properties& gpu, const TilingRequest& request) {
  Tiling largest = fit_registers(gpu, request);
  const int64_t rows = request.typical_queries * largest.block_heads;
  const bool one_wave = request.pass == Pass::Forward && rows <= kTile;
  if (one_wave && largest.slices == 1 && !request.batch_invariant) {
    if (const auto decoding = fit_decoding(gpu, request, largest)) return with_shared_memory(gpu, request, *decoding);
  }
  std::optional<Tiling> tiling = fit_blocks(gpu, request, largest);
  if (!tiling) {
    largest.piece_width = part_width(largest.piece_width, kPieceBytes / request.element_bytes);
    tiling = fit_blocks(gpu, request, largest);
  }
  require<std::runtime_error>(tiling.has_value(), "attention: ", gpu.name, " has too little shared memory, at ",
                              gpu.shared_bytes, " bytes");
  // Shrinking the block last keeps the streamed tile, and so each row's bits, independent of the number of queries.
  if (request.pass != Pass::KeyGradients && rows <= 4 * kTile) tiling->wave_tiles = 1;
  set_waves(gpu, *tiling, one_wave ? 1 : tiling->threads / gpu.wave_size);
  return with_shared_memory(gpu, request, *tiling);
}

}  // namespace tilewright::gpu
