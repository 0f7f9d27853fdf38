// The grammar of variant names, and the resolver without PyTorch. Python's tests compare it with the `kernels` client.
#include "tilewright/variants.h"

#include <gmock/gmock.h>

#include <random>

#include "variants/name.h"

namespace tilewright::variants {
namespace {

using testing::ElementsAre;

std::vector<std::string> accepted(const std::vector<Build>& builds, const System& system) {
  std::vector<std::string> names;
  for (const Decision& decision : resolve(builds, system))
    if (decision.accepted) names.push_back(builds[decision.build].variant);
  return names;
}

TEST(Variants, SplitsUndottedVersions) {
  for (const auto& [tag, version] : {std::pair{"rocm71", "7.1"},
                                     {"rocm714", "7.14"},
                                     {"rocm100", "10.0"},
                                     {"rocm1010", "10.10"},
                                     {"cu128", "12.8"},
                                     {"xpu20253", "2025.3"},
                                     {"cann82", "8.2"}}) {
    const std::string name = std::string("torch210-cxx11-") + tag + "-x86_64-linux";
    const Variant variant = parse(name).value();
    EXPECT_EQ(variant.backend_version.value().text(), version);
    EXPECT_EQ(variant.framework_version.text(), "2.10");
  }
}

TEST(Variants, RefusesNearMisses) {
  for (const char* name : {"",
                           "-",
                           "torch",
                           "torch-",
                           "torch2-cpu-x86_64-linux",
                           "torch210-cu-x86_64-linux",
                           "torch210-cu1-x86_64-linux",
                           "torch210-cpu-x86_64",
                           "torch210-cpu-x86_64-linux-",
                           "torch210-cpu-x86_64-linux-gnu",
                           "torch210-cpu--linux",
                           "torch210-cuda-12.8-x86_64-linux",
                           "torch-2.10-cu128-cpython-3.9-abi3-x86_64-linux",
                           "torch-2.10-cpu-x86_64-linux",
                           "torch-2.10-cpu-cpython-3.14-abi3t-x86_64-linux",
                           "torch-stable-abi210-cxx11-cpu-x86_64-linux",
                           "torch299999999999-cpu-x86_64-linux",
                           "torch210-cpu-x/y-linux",
                           "torch-cuda-12.8",
                           "sdk-universal",
                           "sdk-cuda-12.8",
                           "mlx"}) {
    EXPECT_FALSE(parse(name).has_value()) << name;
  }
}

TEST(Variants, PrefersTheNewestMinorThatTheSystemRuns) {
  std::vector<Build> builds;
  for (const char* tag : {"71", "100", "714", "102", "101", "72"})
    builds.push_back({std::string("torch-stable-abi210-rocm") + tag + "-x86_64-linux"});
  EXPECT_THAT(accepted(builds, {.torch = "2.14.1+rocm10.1", .backend = "rocm", .backend_version = "10.1.0"}),
              ElementsAre(builds[4].variant, builds[1].variant));
}

TEST(Variants, DecidesOnceForEachOfManyDamagedNames) {
  const std::vector<std::string> seeds = {"torch213-cxx11-rocm714-x86_64-linux", "torch-universal",
                                          "sdk-cuda-12.8-cpython-3.15-abi3t-x86_64-linux",
                                          "torch-stable-abi-2.10-xpu-2025.3-cpython-3.9-abi3-x86_64-linux"};
  constexpr std::string_view kEdits("-.0149at\0\xff", 10);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<Build> builds;
  for (int n = 0; n < 20000; ++n) {
    std::string name = seeds[n % seeds.size()];
    name.replace(random() % name.size(), random() % 6, random() % 12, kEdits[random() % kEdits.size()]);
    builds.push_back({name, {name}});
  }
  std::vector<int> counts(builds.size());
  for (const Decision& decision : resolve(builds, {.torch = "2.13", .gpu = "9.0"})) {
    ++counts.at(decision.build);
    ASSERT_EQ(decision.accepted, builds[decision.build].variant == "torch-universal") << builds[decision.build].variant;
  }
  EXPECT_THAT(counts, testing::Each(1));
}

}  // namespace
}  // namespace tilewright::variants
