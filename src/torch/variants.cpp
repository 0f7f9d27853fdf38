#include "tilewright/variants.h"

#include "core/error.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) {
    words.emplace_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(text.size(), words.back().size() + 1));
  }
  return words;
}

/// Gives a line per decision: the name's place, `accepted`, `well_formed` and the reason.
void resolve(Stack& stack) {
  const auto text = [&] { return stack.take<std::string>(); };
  const auto flag = [&] { return stack.take<int64_t>() != 0; };
  const auto optional_flag = [&] {
    const auto number = stack.take<std::optional<int64_t>>();
    return number ? std::optional(*number != 0) : std::nullopt;
  };
  const auto names = stack.take<std::vector<std::string>>();
  const auto architectures = stack.take<std::vector<std::string>>();
  const variants::System system = {.cpu = text(),
                                   .os = text(),
                                   .torch = text(),
                                   .cxx11_abi = optional_flag(),
                                   .backend = text(),
                                   .backend_version = text(),
                                   .gpu = text(),
                                   .python = text(),
                                   .free_threaded = flag(),
                                   .macos = text(),
                                   .tvm_ffi = text(),
                                   .mlx = flag()};
  require(names.size() == architectures.size(), "resolve_variants: each name needs its architectures");

  std::vector<variants::Build> builds;
  builds.reserve(names.size());
  for (size_t n = 0; n < names.size(); ++n) builds.push_back({names[n], words_of(architectures[n])});
  std::string lines;
  for (const auto& [build, accepted, well_formed, reason] : variants::resolve(builds, system))
    lines += concat(build, accepted ? " 1" : " 0", well_formed ? " 1 " : " 0 ", reason, "\n");
  stack.give(lines);
}

std::vector<Operator> operators() {
  return {
      {"resolve_variants(str[] names, str[] architectures, str cpu, str os, str torch, int? cxx11_abi, "
       "str backend, str backend_version, str gpu, str python, int free_threaded, str macos, str tvm_ffi, "
       "int mlx) -> str",
       boxed<resolve>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
