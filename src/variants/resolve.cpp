#include <array>
#include <tuple>

#include "core/error.h"
#include "tilewright/variants.h"
#include "variants/architectures.h"
#include "variants/name.h"

namespace tilewright::variants {
namespace {

constexpr Version kFirstMacosWithMetal4 = {26, 0};

std::optional<Version> version_of(std::string_view field, const std::string& text) {
  std::string_view rest = text;
  const auto version = take_dotted(rest);
  require(version || text.empty(), "resolve: ", field, " must be a version such as 2.10, not '", text, "'");
  return version;
}

std::string shown(std::optional<Version> version) { return version ? version->text() : "none"; }
std::string shown(std::optional<bool> cxx11_abi) { return !cxx11_abi ? "none" : *cxx11_abi ? "cxx11" : "cxx98"; }

std::string shown(std::string_view backend, std::optional<Version> version) {
  return version ? concat(backend, " ", version->text()) : concat(backend);
}

/// Each method gives the reason for a rejection, or nothing.
class Judge {
 public:
  explicit Judge(const System& system)
      : system_(system),
        torch_(version_of("torch", system.torch)),
        backend_(version_of("backend_version", system.backend_version)),
        python_(version_of("python", system.python)),
        macos_(version_of("macos", system.macos)),
        tvm_ffi_(version_of("tvm_ffi", system.tvm_ffi)) {
    require(is_backend(system.backend), "resolve: backend must be cpu, cuda, rocm, xpu, cann, metal, neuron or tpu",
            ", not '", system.backend, "'");
    require(has_versions(system.backend) == backend_.has_value(), "resolve: the backend ", system.backend,
            backend_ ? " takes no backend_version" : " needs a backend_version");
    require(system.gpu.empty() || is_gpu_name(system.gpu),
            "resolve: gpu must be a capability such as 9.0 or a target such as gfx942, not '", system.gpu, "'");
  }

  [[nodiscard]] std::string objection(const Variant& variant, const Build& build) const {
    std::string reason = variant.platform ? platform(*variant.platform) : "";
    if (reason.empty()) reason = framework(variant);
    if (reason.empty()) reason = backend(variant);
    return reason.empty() ? card(build.architectures) : reason;
  }

 private:
  [[nodiscard]] std::string platform(const Platform& built) const {
    if (system_.free_threaded && !built.abi3t) return "free-threaded Python needs an abi3t build";
    if (python_ < built.python)
      return concat("Python version (", built.python.text(), ") is newer than system Python (", shown(python_), ")");
    if (built.cpu != system_.cpu) return concat("CPU (", built.cpu, ") does not match system CPU (", system_.cpu, ")");
    if (built.os != system_.os) return concat("OS (", built.os, ") does not match system OS (", system_.os, ")");
    return "";
  }

  [[nodiscard]] std::string framework(const Variant& variant) const {
    const auto mismatch = [](std::string_view what, const std::string& built, const std::string& present) {
      return concat(what, " (", built, ") does not match environment ", what, " (", present, ")");
    };
    const Version version = variant.framework_version;
    if (variant.framework == Framework::Mlx && !system_.mlx) return "MLX is not installed";
    if (variant.framework == Framework::StableTorch && torch_ < version)
      return concat("Torch stable ABI version (", version.text(), ") is too new for environment Torch version (",
                    shown(torch_), ")");
    if (variant.framework == Framework::TvmFfi && tvm_ffi_ != version)
      return mismatch("tvm-ffi version", version.text(), shown(tvm_ffi_));
    if (variant.framework == Framework::Torch && variant.platform && torch_ != version)
      return mismatch("Torch version", version.text(), shown(torch_));
    if (variant.cxx11_abi && variant.cxx11_abi != system_.cxx11_abi)
      return mismatch("Torch C++ ABI", shown(variant.cxx11_abi), shown(system_.cxx11_abi));
    return "";
  }

  [[nodiscard]] std::string backend(const Variant& variant) const {
    const std::string_view name = variant.backend;
    const auto version = variant.backend_version;
    if (name.empty() || name == "universal") return "";
    if (name == system_.backend && version && (name == "cuda" || name == "rocm")) {
      const std::string_view title = name == "cuda" ? "CUDA" : "ROCm";
      if (version->runs_on(*backend_)) return "";
      return concat(title, " version (", version->text(), ") is not compatible with system ", title, " version (",
                    backend_->text(), ")");
    }
    if (name != system_.backend || (version && version != backend_))
      return concat("backend (", shown(name, version), ") does not match selected backend (",
                    shown(system_.backend, backend_), ")");
    if (name == "metal" && variant.platform && macos_ < kFirstMacosWithMetal4)
      return concat("Metal builds need macOS 26 or later, not ", shown(macos_));
    return "";
  }

  [[nodiscard]] std::string card(std::span<const std::string> architectures) const {
    if (system_.gpu.empty() || covers(architectures, system_.gpu)) return "";
    return concat("GPU architectures (", join(architectures), ") do not cover system GPU (", system_.gpu, ")");
  }

  const System& system_;
  std::optional<Version> torch_, backend_, python_, macos_, tvm_ffi_;
};

/// Lower is better.
using Rank = std::array<int, 8>;

Rank rank_of(const Variant& variant) {
  const bool any_backend = variant.backend.empty() || variant.backend == "universal";
  const auto kind = static_cast<int>(variant.framework);
  if (!variant.platform) return {1, variant.framework == Framework::Sdk ? 1 : 0, any_backend ? 1 : 0};
  const Version abi = variant.framework == Framework::StableTorch ? variant.framework_version : Version{};
  const Version python = variant.platform->python;
  return {0,
          kind,
          -abi.major,
          variant.cxx11_abi ? 1 : -abi.minor,
          any_backend ? 1 : -variant.backend_version.value_or(Version{}).minor,
          variant.platform->abi3t ? 1 : 0,
          -python.major,
          -python.minor};
}

}  // namespace

std::vector<Decision> resolve(std::span<const Build> builds, const System& system) {
  const Judge judge(system);
  std::vector<Decision> decisions;
  std::vector<Rank> ranks;
  for (const Build& build : builds) {
    const auto variant = parse(build.variant);
    const std::string objection = variant ? judge.objection(*variant, build) : "not a variant name";
    decisions.push_back({.build = decisions.size(),
                         .accepted = objection.empty(),
                         .well_formed = variant.has_value(),
                         .reason = objection.empty() ? "compatible" : objection});
    ranks.push_back(variant && objection.empty() ? rank_of(*variant) : Rank{});
  }
  // Names break ties, so that the choice does not depend on the order of a listing.
  std::ranges::sort(decisions, {}, [&](const Decision& decision) {
    const size_t at = decision.build;
    return std::tuple(!decision.accepted, !decision.well_formed, ranks[at], std::string_view(builds[at].variant), at);
  });
  if (!decisions.empty() && decisions.front().accepted) decisions.front().reason += ", preferred";
  return decisions;
}

}  // namespace tilewright::variants
