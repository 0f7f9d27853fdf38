// Products of many rows on a matrix unit, which multiplies bf16 weights faster than they could be packed. So they
// are its left operand, as they lie, and the rows and their sums are turned instead.
#pragma once

class InPlaceProduct {
 public:
  static bool takes(const Weights& weights) {
    const TensorView& values = weights.values;
    const int64_t halves =
        std::bit_cast<int64_t>(values.data) / 2 | values.strides[0] | values.strides[1] | weights.depth();
    return unit_in_use() != nullptr && values.dtype == DType::BFloat16 && weights.along_depth() && halves % 2 == 0;
  }

  InPlaceProduct(int most_rows, int depth, Arena& arena)
      : x_(arena, most_rows, words_in(depth)),
        turned_(arena, most_rows, kColumns),
        pointers_(arena.allocate<char*>(most_rows)),
        ones_(arena.allocate<Real>(most_rows + kLanes)) {
    std::fill_n(ones_, most_rows + kLanes, Real{1});
    turned_.clear(most_rows);
  }

  void arrange(const Rows& rows) const { pack_panels(rows, x_); }

  void run(const Weights& weights, const ProductTask& task, int first_column, Sums sums) const {
    for (int row = 0; row < task.rows; ++row) pointers_[row] = reinterpret_cast<char*>(sums[row]);
    for (int first = 0; first < task.columns; first += kColumns) {
      const int columns = std::min(kColumns, task.columns - first);
      for (int row = 0; row < task.rows; row += kPanelLanes) {
        multiply<Order::RowMajor>(
            {.a = reinterpret_cast<const Word*>(weights.values.address(task.expert, first_column + first)),
             .a_stride = weights.values.strides[1] / kPack,
             .b = x_.at(row, 0),
             .b_stride = kPanelLanes,
             .c = turned_.at(row, 0),
             .c_stride = kPanelLanes,
             .rows = columns,
             .vectors = vectors_in(std::min(kPanelLanes, task.rows - row)),
             .depth = words_in(static_cast<int>(weights.depth()))});
      }
      unpack_panels(turned_, ones_, {pointers_, task.rows, columns, DType::Float32, first * int64_t{sizeof(Real)}});
    }
  }

 private:
  static constexpr int kColumns = 64;

  Panels<Word> x_;
  Panels<Real> turned_;
  char** pointers_;
  Real* ones_;
};
