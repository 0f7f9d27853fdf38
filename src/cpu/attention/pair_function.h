// One worker's evaluation of a mask or score change: row terms per block, column terms per tile, the rest per pair.
#pragma once

#include <algorithm>

#include "cpu/attention/plan.h"

namespace tilewright::cpu {

class PairFunction {
 public:
  PairFunction(const AttentionPlan& plan, const PreparedFunction& prepared, Arena& arena);
  PairFunction(const PairFunction&) = delete;
  PairFunction& operator=(const PairFunction&) = delete;

  void begin_block(const RowBlock& block);
  /// At most Machine::kCapacity keys. Spare lanes, here and in a block, repeat the last real one.
  void begin_keys(int64_t first, int count);

  /// The most keys that `run_panel` takes at once.
  [[nodiscard]] int strip() const { return Machine::kCapacity / pairs_.lanes(); }

  /// Evaluates a grid of [key][the panel's rows]. `key` counts from the first of `begin_keys`.
  void run_panel(int panel, int key, int keys, const void* score, const void* upstream, void* destination);
  /// Evaluates one row against all the keys of `begin_keys`.
  void run_row(int row, const void* score, void* destination);

  /// After a run, these throw std::out_of_range if a fault spoiled one of its pairs for which `matters(row, key)`.
  template <class Matters>
  void check_panel(int panel, int key, int keys, const Matters& matters) const {
    const int lanes = pairs_.lanes();
    for (int n = first_fault(keys * lanes); n < keys * lanes; ++n) {
      check(n, panel * lanes + n % lanes, key + n / lanes, matters);
    }
  }
  template <class Matters>
  void check_row(int row, const Matters& matters) const {
    for (int n = first_fault(key_count_); n < key_count_; ++n) check(n, row, n, matters);
  }

  [[nodiscard]] const Machine& rows() const { return rows_; }
  [[nodiscard]] const Machine& columns() const { return columns_; }
  [[nodiscard]] const Machine& pairs() const { return pairs_; }

 private:
  template <class Matters>
  void check(int element, int row, int key, const Matters& matters) const {
    if (pairs_.output<int32_t>(1)[element] != 0 && row < block_->rows && matters(row, key)) raise_fault(row, key);
  }
  /// `count` if there is none.
  [[nodiscard]] int first_fault(int count) const;
  [[noreturn]] void raise_fault(int row, int key) const;

  const PreparedFunction& prepared_;
  Machine rows_;
  Machine columns_;
  Machine pairs_;
  void* heads_;
  void* positions_;
  void* keys_;
  double scale_;
  float single_scale_;
  const RowBlock* block_ = nullptr;
  int64_t first_key_ = 0;
  int key_count_ = 0;
};

}  // namespace tilewright::cpu
