// One thread's share of a grouped product.
#pragma once

/// For weights that are not quantised. It keeps the last task's rows as they were laid out.
class DenseProduct {
 public:
  DenseProduct(const ProductJob& job, Arena& arena)
      : job_(job),
        weights_(job.product.weights),
        x_(arena.allocate<Word>(job.most_rows * (round_up(weights_.depth(), kBlockDepth) + kBlockDepth))),
        panel_(arena.allocate<Word>(kBlockWords * kPanelLanes)) {
    if (kPack == 2 && InPlaceProduct::takes(weights_))
      in_place_.emplace(job.most_rows, static_cast<int>(weights_.depth()), arena);
  }

  void run(const ProductTask& task, int first_column, const Rows& rows, bool is_new, Sums sums) {
    if (kPack == 2 && in_place_ && !task.streams) {
      if (is_new) in_place_->arrange(rows);
      return in_place_->run(weights_, task, first_column, sums);
    }
    visit_reader(weights_, [&]<class Reader>(std::type_identity<Reader>) {
      const Reader weights(weights_, task.expert);
      const Patch whole{first_column, task.columns, 0, rows.width};
      if (task.streams) {
        if (is_new) Stream<Reader>::arrange(rows, x_);
        return Stream<Reader>(weights, x_, task.rows, rows.width).run(first_column, task.columns, sums);
      }
      if constexpr (kHasStrips && Reader::kAlongDepth) {
        if (!job_.batch_invariant && suits_strips(weights_, task.rows)) {
          if (is_new) StripProduct<Reader>::arrange(rows, x_);
          return StripProduct<Reader>::run(weights, x_, task.rows, whole, panel_, sums);
        }
      }
      if (is_new) pack_blocks(rows, x_);
      multiply_packed(weights, x_, task.rows, whole, panel_, sums);
    });
  }

 private:
  const ProductJob& job_;
  const Weights& weights_;
  Word* x_;
  Word* panel_;
  std::optional<InPlaceProduct> in_place_;
};

template <class Multiplier>
void multiply_tasks_with(const ProductJob& job) {
  constexpr int kLine = 64 / sizeof(Real);
  const matmul::Product& product = job.product;
  const int halves = product.pairs_columns() && product.halves == GateLayout::Concatenated ? 2 : 1;
  Arena arena;
  Multiplier multiplier(job, arena);
  char** pointers = arena.allocate<char*>(job.most_rows);
  Real* memory = arena.allocate<Real>(job.most_sums + job.most_rows * kLine);
  int arranged = -1;
  const auto multiply_task = [&](const ProductTask& task, Sums sums, int width) __attribute__((noinline)) {
    const Rows rows{pointers, task.rows, static_cast<int>(product.weights.depth()), product.input.view.dtype};
    if (rows.width == 0) return static_cast<void>(std::fill_n(memory, task.rows * sums.stride, Real{0}));
    for (int half = 0; half < halves; ++half, sums.data += width) {
      const bool is_new = std::exchange(arranged, task.first) != task.first;
      for (int row = 0; is_new && row < task.rows; ++row)
        pointers[row] = job.groups.row(product.input, task.first + row);
      multiplier.run(task, half * static_cast<int>(product.weights.columns() / 2) + task.column, rows, is_new, sums);
    }
  };
  visit_activations(product.input.view.dtype, [&]<class T>(T) {
    Finisher<T> finisher(job, arena);
    while (const auto number = job.queue.next()) {
      const ProductTask& task = job.tasks[*number];
      const auto width = static_cast<int>(round_up(task.columns, kColumnUnit));
      const Sums sums{memory, halves * width + kLine};
      multiply_task(task, sums, width);
      finisher.run(task, sums, width);
    }
  });
}

inline void multiply_tasks(const ProductJob& job) {
  if (!job.product.weights.is_quantized()) return multiply_tasks_with<DenseProduct>(job);
  visit_codes(job.product.weights,
              [&]<class Codes>(std::type_identity<Codes>) { multiply_tasks_with<CodeProduct<Codes>>(job); });
}
