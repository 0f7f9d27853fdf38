#include "gpu/dispatch.h"

#include <array>
#include <utility>

#include "core/error.h"
#include "gpu/attention/call.h"
#include "gpu/matmul/call.h"

namespace tilewright::gpu {

void check_device_errors(Gpu& gpu, std::string_view operation) {
  static constexpr auto kCauseByFlag = std::to_array<std::pair<int, std::string_view>>({
      {tw::kBadOffsets, "query_offsets or key_offsets that decrease or pass the end"},
      {tw::kBadLengths, "key_lengths or key_starts out of range"},
      {tw::kBadPage, "an entry of page_table that is not a page"},
      {tw::kBadMaskIndex, "a mask that indexes a captured tensor out of range, or divides an integer by zero"},
      {tw::kBadScoreIndex, "a score that indexes a captured tensor out of range, or divides an integer by zero"},
      {tw::kBadCachePlace,
       "slots, offsets, key_lengths, key_starts or an entry of page_table out of range in append_cache"},
      {tw::kBadCacheFactor,
       "a position outside cos and sin, or a key_scale or value_scale that is not positive and finite, in "
       "append_cache"},
      {tw::kBadBlockList, "kv_num_blocks or kv_indices, or their full_ forms, out of range in a block mask"},
      {tw::kBadRouting, "expert_ids, token_ids, ends or order out of range"},
  });
  volatile int32_t* flags = gpu.fault_words();
  std::string causes;
  for (const auto& [flag, cause] : kCauseByFlag) {
    if (flags[flag] == 0) continue;
    flags[flag] = 0;
    causes += concat(causes.empty() ? "" : "; ", cause);
  }
  require<std::out_of_range>(causes.empty(), operation,
                             ": an earlier call on this GPU gave NaN or left work undone, because of ", causes);
}

}  // namespace tilewright::gpu
