#include "gpu/hopper.h"

#include <array>
#include <bit>
#include <cstdlib>

#include "core/error.h"

namespace tilewright::gpu {

std::optional<std::string_view> hopper_obstacle(const Gpu& gpu) {
  const char* setting = std::getenv("TILEWRIGHT_GPU");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view choice = setting != nullptr && *setting != 0 ? setting : "hopper";
  require(choice == "portable" || choice == "hopper", "TILEWRIGHT_GPU must be portable or hopper, but is \"", choice,
          "\"");
  if (!gpu.properties().runs_hopper_kernels) return "the card is of another kind";
  if (choice != "hopper") return "TILEWRIGHT_GPU is portable";
  return std::nullopt;
}

tw::TensorMapWords panel_map(Gpu& gpu, const TensorView& tensor, int rows, int row_bytes) {
  const std::array box = {1, 1, rows, row_bytes / size_of(tensor.dtype)};
  return std::bit_cast<tw::TensorMapWords>(gpu.tensor_map(tensor, box, row_bytes == 128 ? 128 : 0));
}

}  // namespace tilewright::gpu
