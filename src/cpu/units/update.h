#pragma once

/// Updates one vector in each of `rows` rows of C, from `c` down, with sums that lie `step` apart.
TILEWRIGHT_INLINE void update_rows(const PairProduct& product, float* c, int column, const Reals* sums, int step,
                                   int rows) {
  const ptrdiff_t stride = product.c_stride;
  if (product.update == Update::Store) {
    for (int r = 0; r < rows; ++r, c += stride, sums += step) store(c, *sums);
    return;
  }
  // A factor of 1 gives the bits of a plain addition.
  const Reals factors = product.update == Update::Add ? splat<Reals>(1) : load<Reals>(product.rescale + column);
  for (int r = 0; r < rows; ++r, c += stride, sums += step) store(c, multiply_add(load<Reals>(c), factors, *sums));
}
