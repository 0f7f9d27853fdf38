// Cache writes through the public API, on tensors with gaps and margins.
#include "tilewright/cache.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/tensor.h"

namespace tilewright::test {
namespace {

TEST(Cache, AppendsRotatedKeysToPagesAndTouchesNothingElse) {
  for_each_seed(30, [](Random& random) {
    const DType dtype = random.pick({DType::Float16, DType::BFloat16, DType::Float32, DType::Float64});
    const Tensor key_cache(dtype, {3, 1, 2, 2, 2}, random);
    const Tensor value_cache(dtype, {3, 1, 2, 4}, random);
    const Tensor rows(dtype, {1, 1, 3, 4}, random);
    for (int n = 0; n < 12; ++n) rows.set_real(n, n + 1);
    const std::vector<int32_t> pages = {2, 0};
    int64_t used = 2;
    // A quarter turn at position 2, and none elsewhere.
    const std::vector<float> cos = {1, 1, 0, 1};
    const std::vector<float> sin = {0, 0, 1, 0};
    const CacheAppend append{.key_cache = key_cache,
                             .value_cache = value_cache,
                             .key = rows,
                             .value = rows,
                             .key_lengths = {&used, DType::Int64, {1}},
                             .page_table = {pages.data(), DType::Int32, {1, 2}},
                             .rotation = {{cos.data(), DType::Float32, {4, 1}}, {sin.data(), DType::Float32, {4, 1}}}};
    EXPECT_THROW(append_cache(append), std::out_of_range);
    EXPECT_TRUE(key_cache.untouched() && value_cache.untouched());

    used = 1;
    append_cache(append);
    const std::vector<double> keys = {1, 2, 3, 4, -6, 5, 7, 8, 9, 10, 11, 12};
    for (int n = 0; n < 12; ++n) {
      EXPECT_EQ(key_cache.real((n + 20) % 24), keys[n]);
      EXPECT_EQ(value_cache.real((n + 20) % 24), n + 1);
      EXPECT_TRUE(std::isnan(key_cache.real(n + 8)));
    }
    EXPECT_TRUE(key_cache.markers_intact() && value_cache.markers_intact());
  });
}

}  // namespace
}  // namespace tilewright::test
