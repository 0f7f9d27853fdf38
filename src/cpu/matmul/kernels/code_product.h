// The choice among the ways to multiply codes, which may depend on the numbers in a task's rows.
#pragma once

/// One thread's. It keeps the last task's rows as they were laid out, since the next often has the same.
template <class Codes>
class CodeProduct {
  using Streamed = CodeStream<StepsOf<Codes>>;
  using Strips = StripProduct<QuantizedWeights<Codes>>;

 public:
  CodeProduct(const ProductJob& job, Arena& arena)
      : job_(job),
        weights_(job.product.weights),
        buffers_(weights_, Codes::unit(), arena),
        x_(arena.allocate<Word>(job.most_rows * std::max<int64_t>(round_up(weights_.depth(), kBlockDepth) / kPack,
                                                                  Streamed::words_for(weights_)))),
        panel_(arena.allocate<Word>(kBlockWords * kPanelLanes)) {
    if constexpr (MultipliesIntegers<Codes>) {
      if (!job.batch_invariant && IntegerProduct<Codes>::takes(job.most_rows))
        integers_.emplace(job.most_rows, weights_, arena);
    }
  }

  void run(const ProductTask& task, int first_column, const Rows& rows, bool is_new, Sums sums) {
    const QuantizedWeights<Codes> reader(weights_, task.expert, buffers_);
    if (is_new) way_ = arrange(task, reader, rows);
    const Patch whole{first_column, task.columns, 0, rows.width};
    if (way_ == Way::Streamed) {
      Streamed(reader, weights_, x_, rows.count).run(first_column, task.columns, sums);
    } else if (way_ == Way::Packed) {
      multiply_packed(reader, x_, rows.count, whole, panel_, sums);
    } else if (way_ == Way::Strips) {
      if constexpr (kHasStrips) Strips::run(reader, x_, rows.count, whole, panel_, sums);
    } else if constexpr (MultipliesIntegers<Codes>) {
      IntegerProduct<Codes>(reader, *integers_, panel_).run(rows.count, whole, sums);
    }
    scale_sums(job_, task, first_column, sums);
  }

 private:
  enum class Way : uint8_t { Integers, Streamed, Strips, Packed };

  Way arrange(const ProductTask& task, const QuantizedWeights<Codes>& reader, const Rows& rows) {
    if constexpr (MultipliesIntegers<Codes>) {
      if (integers_ && IntegerProduct<Codes>::takes(rows.count) && integers_->arrange(rows)) return Way::Integers;
    }
    if (task.streams && Streamed(reader, weights_, x_, rows.count).arrange(rows)) return Way::Streamed;
    if constexpr (kHasStrips) {
      if (!job_.batch_invariant && suits_strips(weights_, rows.count)) {
        Strips::arrange(rows, x_);
        return Way::Strips;
      }
    }
    pack_blocks(rows, x_);
    return Way::Packed;
  }

  const ProductJob& job_;
  const Weights& weights_;
  ScaleBuffers buffers_;
  Word* x_;
  Word* panel_;
  std::optional<IntegerRows<IntegerProduct<Codes>>> integers_;
  Way way_ = Way::Packed;
};
