#include "cpu/attention/pair_function.h"

#include <bit>

#include "core/error.h"
#include "core/scalar.h"

namespace tilewright::cpu {
namespace {

using expr::Input;
using Layout = Source::Layout;

static_assert(std::endian::native == std::endian::little, "an int64 scalar also serves as its int32 value");

template <class Visitor>
void visit_index_type(bool wide, const Visitor& visit) {
  if (wide) {
    visit(int64_t{});
  } else {
    visit(int32_t{});
  }
}

Source term(const Machine& machine, int index, int element, Layout layout) {
  return {machine.output(index) + ptrdiff_t{element} * machine.output_bytes(index), layout};
}

}  // namespace

PairFunction::PairFunction(const AttentionPlan& plan, const PreparedFunction& prepared, Arena& arena)
    : prepared_(prepared),
      rows_(plan.kernels.interpreter, prepared.code->rows, prepared.function->parameters, prepared.wide, arena),
      columns_(plan.kernels.interpreter, prepared.code->columns, prepared.function->parameters, prepared.wide, arena),
      pairs_(plan.kernels.interpreter, prepared.code->pairs, prepared.function->parameters, prepared.wide, arena),
      heads_(arena.allocate<int64_t>(Machine::kCapacity)),
      positions_(arena.allocate<int64_t>(Machine::kCapacity)),
      keys_(arena.allocate<int64_t>(Machine::kCapacity)),
      scale_(plan.scale),
      single_scale_(static_cast<float>(plan.scale)) {
  const void* scale = plan.in.query.dtype == DType::Float64 ? static_cast<const void*>(&scale_) : &single_scale_;
  rows_.input(Input::Scale) = columns_.input(Input::Scale) = {scale};
  rows_.input(Input::Row) = {positions_, Layout::Grid};
  columns_.input(Input::Column) = {keys_, Layout::Grid};
}

void PairFunction::begin_block(const RowBlock& block) {
  block_ = &block;
  for (Machine* machine : {&rows_, &columns_}) {
    machine->input(Input::Batch) = {&block.sequence->index};
    machine->input(Input::Head) = {&block.first_head};
    machine->input(Input::QueryLength) = {&block.sequence->query_length};
    machine->input(Input::KeyLength) = {&block.sequence->key_length};
  }
  if (prepared_.heads == expr::Heads::Mixed) rows_.input(Input::Head) = {heads_, Layout::Grid};
  const auto panels = static_cast<int>(ceil_div(block.rows, rows_.lanes()));
  visit_index_type(prepared_.wide, [&]<class Int>(Int) {
    auto* heads = static_cast<Int*>(heads_);
    auto* positions = static_cast<Int*>(positions_);
    block.for_each_row([&](int row, int64_t h, int64_t i) {
      heads[row] = static_cast<Int>(h);
      positions[row] = static_cast<Int>(i);
    });
    for (Int* values : {heads, positions}) {
      std::fill(values + block.rows, values + panels * rows_.lanes(), Int{values[block.rows - 1]});
    }
  });
  rows_.run(panels);
}

void PairFunction::begin_keys(int64_t first, int count) {
  first_key_ = first;
  key_count_ = count;
  if (columns_.outputs() == 0) return;
  const auto grid_rows = static_cast<int>(ceil_div(count, columns_.lanes()));
  visit_index_type(prepared_.wide, [&]<class Int>(Int) {
    auto* keys = static_cast<Int*>(keys_);
    for (int key = 0; key < count; ++key) keys[key] = static_cast<Int>(first) + key;
    std::fill(keys + count, keys + grid_rows * columns_.lanes(), Int{keys[count - 1]});
  });
  columns_.run(grid_rows);
}

void PairFunction::run_panel(int panel, int key, int keys, const void* score, const void* upstream, void* destination) {
  const int first_row = panel * rows_.lanes();
  for (int n = 0; n < pairs_.row_terms(); ++n) pairs_.row_term(n) = term(rows_, n, first_row, Layout::PerLane);
  for (int n = 0; n < pairs_.column_terms(); ++n) pairs_.column_term(n) = term(columns_, n, key, Layout::PerRow);
  pairs_.input(Input::Score) = {score, Layout::Grid};
  pairs_.input(Input::Upstream) = {upstream, Layout::Grid};
  pairs_.run(keys, destination);
}

void PairFunction::run_row(int row, const void* score, void* destination) {
  for (int n = 0; n < pairs_.row_terms(); ++n) pairs_.row_term(n) = term(rows_, n, row, Layout::Scalar);
  for (int n = 0; n < pairs_.column_terms(); ++n) pairs_.column_term(n) = term(columns_, n, 0, Layout::Grid);
  pairs_.input(Input::Score) = {score, Layout::Grid};
  pairs_.run(static_cast<int>(ceil_div(key_count_, pairs_.lanes())), destination);
}

int PairFunction::first_fault(int count) const {
  if (!prepared_.checked) return count;
  const int32_t* faults = pairs_.output<int32_t>(1);
  int32_t found = 0;
  for (int n = 0; n < count; ++n) found |= faults[n];
  return found == 0 ? count : static_cast<int>(std::find(faults, faults + count, -1) - faults);
}

void PairFunction::raise_fault(int row, int key) const {
  std::string shapes;
  for (const TensorView& capture : prepared_.function->parameters.captures) shapes += concat(" ", capture);
  fail<std::out_of_range>("attention: ", name_of(prepared_.role),
                          " indexes a captured tensor out of range, or divides an integer by zero, at b=",
                          block_->sequence->index, " h=", block_->head(row), " i=", block_->position(row),
                          " j=", first_key_ + key, shapes.empty() ? "" : concat(" (it captures", shapes, ")"));
}

}  // namespace tilewright::cpu
