#include "gpu/attention/device_function.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "expr/emit.h"
#include "expr/tile_bounds.h"

namespace tilewright::gpu {
namespace {

using expr::Program;
using expr::Purpose;

std::string types_of(const Program& terms) {
  std::string letters;
  constexpr std::string_view kLetterByType = "iifd";
  for (const int output : terms.outputs) letters += kLetterByType[static_cast<size_t>(terms.nodes[output].type)];
  return letters;
}

/// A bit for each of the first 32 terms that `holds` for.
template <class Predicate>
uint32_t terms_where(const Program& terms, Predicate holds) {
  uint32_t bits = 0;
  for (size_t n = 0; n < std::min<size_t>(terms.outputs.size(), 32); ++n) bits |= holds(terms.outputs[n]) ? 1U << n : 0;
  return bits;
}

/// The terms that are cheaper to fetch from another lane than to work out for each position.
uint32_t costly_terms(const Program& terms, expr::Heads heads) {
  using expr::Op;
  const std::vector<expr::Variation> varies = variations(terms, heads);
  std::vector<bool> costly;
  for (size_t n = 0; n < terms.nodes.size(); ++n) {
    const expr::Node& node = terms.nodes[n];
    bool is_costly = varies[n] != expr::kUniform &&
                     (node.op == Op::Load || node.op == Op::FloorDiv || node.op == Op::Mod || node.op == Op::Div ||
                      node.op == Op::Fmod || node.op == Op::Pow || (node.op >= Op::Sqrt && node.op <= Op::Erf));
    for (int k = 0; k < arity(node.op); ++k) is_costly = is_costly || costly[node.operands[k]];
    costly.push_back(is_costly);
  }
  return terms_where(terms, [&](int node) { return costly[node]; });
}

FunctionSource write(const Function& function, const FunctionSetting& setting, bool wide) {
  const Program& program = function.definition->program();
  const Program lowered = lower(program, setting.purpose, setting.heads, setting.wanted_captures);
  const expr::Hoisted hoisted = hoist(lowered, setting.heads);
  FunctionSource source{.body = "NoFunction {\n",
                        .row_terms = static_cast<int>(hoisted.rows.outputs.size()),
                        .column_terms = static_cast<int>(hoisted.columns.outputs.size()),
                        .rows_use_head = hoisted.rows.reads(expr::Input::Head),
                        .columns_use_head = hoisted.columns.reads(expr::Input::Head)};
  const auto constant = [&](std::string_view type, std::string_view name, auto value) {
    source.body += concat("  static constexpr ", type, " ", name, " = ", value, ";\n");
  };
  constant("bool", "kPresent", true);
  constant("bool", "kChecked", setting.purpose == Purpose::CheckedValue);
  constant("bool", "kColumnsUseHead", source.columns_use_head);
  constant("int", "kRowTerms", source.row_terms);
  constant("int", "kColumnTerms", source.column_terms);
  constant("int", "kOutputs", lowered.outputs.size());
  const expr::EmitOptions options{function.parameters, setting.device, wide};
  const auto add_terms = [&](const Program& terms, std::string_view name, std::string_view suffix) {
    constant("uint32_t", concat("kCostly", suffix), costly_terms(terms, setting.heads));
    constant("uint32_t", concat("kWide", suffix),
             terms_where(terms, [&](int node) { return is_wide(terms.nodes[node], options); }));
    source.body += emit(terms, name, options);
  };
  add_terms(hoisted.rows, "rows", "Rows");
  add_terms(hoisted.columns, "columns", "Columns");
  source.body +=
      emit(hoisted.pairs, "pairs",
           {function.parameters, setting.device, wide, setting.approximate, &hoisted.rows, &hoisted.columns});

  if (setting.role == expr::Role::Mask) {
    const std::optional<Program> direct = bound_tile_by_indices(lowered, setting.heads);
    source.summarised = !direct;
    constant("bool", "kSummarised", source.summarised);
    constant("bool", "kRowsUseHead", source.rows_use_head);
    source.body += emit(direct ? *direct : bound_tile(hoisted), "bounds", {function.parameters, setting.device});
    source.body += concat("  static TW_DEVICE const char* row_types() { return \"", types_of(hoisted.rows), "\"; }\n");
    source.body +=
        concat("  static TW_DEVICE const char* column_types() { return \"", types_of(hoisted.columns), "\"; }\n");
  }
  if (setting.purpose == Purpose::CaptureGradients) {
    source.body += "  static TW_DEVICE int gradient_of(int load) {\n    constexpr int kGradients[] = {";
    const auto& wanted = setting.wanted_captures;
    for (const int load : differentiated_loads(program, wanted)) {
      source.body += concat(std::find(wanted.begin(), wanted.end(), program.nodes[load].slot) - wanted.begin(), ", ");
    }
    source.body += "0};\n    return kGradients[load];\n  }\n";
  }
  source.body += "};\n";
  return source;
}

}  // namespace

const FunctionSource& source_of(const Function& function, FunctionSetting setting, const expr::Domain& domain) {
  if (!function || (setting.purpose == Purpose::CaptureGradients && setting.wanted_captures.empty()))
    return kNoFunction;
  const auto [all_fit, narrow, may_fault] = ranges_of(function, setting.heads).run(function.parameters, domain);
  if (setting.purpose == Purpose::CheckedValue && !may_fault) setting.purpose = Purpose::Value;
  const std::vector<TensorView>& captures = function.parameters.captures;
  const bool wide = !narrow || std::any_of(captures.begin(), captures.end(), [](const TensorView& capture) {
    return capture.numel() > std::numeric_limits<int32_t>::max();
  });
  std::vector<int> key = {static_cast<int>(setting.role), static_cast<int>(setting.purpose),
                          static_cast<int>(setting.heads), static_cast<int>(wide),
                          static_cast<int>(setting.approximate)};
  for (const TensorView& capture : captures)
    key.push_back(capture.device == setting.device ? static_cast<int>(capture.dtype) : -1);
  key.append_range(setting.wanted_captures);
  return function.definition->derived<FunctionSource>(std::move(key), [&] { return write(function, setting, wide); });
}

}  // namespace tilewright::gpu
