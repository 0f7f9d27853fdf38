// What all launches of one problem share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/matmul.h"
#include "gpu/gate_source.h"
#include "gpu/quant/quant.h"
#include "gpu/runtime/device.h"
// After the types that it uses.
#include "gpu/kernels/matmul/arguments.h"

namespace tilewright::gpu {

tw::List list_of(const TensorView& list);
tw::Matrix matrix_of(const matmul::Matrix& matrix);
tw::WeightMatrices matrices_of(const Weights& weights);

/// Whether kernels can move the rows of all of these in aligned runs.
bool are_aligned(std::initializer_list<tw::Matrix> matrices);
bool is_aligned(const Weights& weights);
bool moves_runs(const matmul::Product& product);
bool moves_runs(const tw::OuterProductArguments& a);

/// Whether the input is still codes, which only the kernels on FP8 instructions take.
bool has_input_codes(const matmul::Product& product);
Weights input_codes(const matmul::Product& product);
/// Whether they have no offsets, and each of their scales holds for whole steps of this many depths.
bool scales_whole_steps(const Weights& codes, int64_t step);
/// The members of C that say what the weights' codes, and the input's, stand for.
std::string code_members(const matmul::Product& product);

/// Launches `function<C>(argument)`, where `declarations` define C.
struct KernelName {
  std::string_view header;
  std::string_view function;
  std::string_view argument_type;
};
void launch_kernel(Gpu& gpu, const KernelName& name, std::string_view declarations, const Launch& launch,
                   const Context& context);

class MatmulCall {
 public:
  MatmulCall(Gpu& device, const matmul::Problem& checked, const Context& caller);

  /// Launches the sort, unless it has been, and fills in `groups`.
  void sort();
  /// The same for a caller that wants the result.
  void sort_into(int32_t* ends, int32_t* order);

  /// How blocks learn their rows. Only those of a kernel for `few_rows` can sort pairs by themselves.
  [[nodiscard]] tw::Grouping grouping(bool few_rows) const;
  /// How many tiles of this many rows a launch needs.
  [[nodiscard]] int64_t row_tiles(tw::Grouping grouping, int rows) const;
  /// Each expert that has rows may end in a tile of one.
  [[nodiscard]] int64_t most_row_tiles(int rows) const;
  /// Fills in the groups, sorted if need be, and the dots of a kernel whose strips have this many columns.
  void prepare(const matmul::Product& product, tw::Grouping grouping, int strip_columns, tw::ProductArguments& a);

  /// The gate, and a struct C that describes the product and has these further `members`.
  [[nodiscard]] std::string declarations(const matmul::Product& product, tw::Grouping grouping,
                                         std::string_view members) const;
  /// The members of C that every kernel with activations has.
  [[nodiscard]] std::string types(bool aligned) const;

  template <class Argument>
  void launch(const KernelName& name, std::string_view declarations, int64_t blocks, int threads, int shared_bytes,
              const Argument& argument) const {
    launch_kernel(gpu, name, declarations, {blocks, threads, shared_bytes, &argument, sizeof(argument)}, context);
  }

  Gpu& gpu;
  const matmul::Problem& problem;
  const Context& context;
  Scratch scratch;
  tw::Groups groups;

 private:
  void adopt();
};

}  // namespace tilewright::gpu
