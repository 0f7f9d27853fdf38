#include "support/tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/scalar.h"

namespace tilewright::test {
namespace {

constexpr auto kMarker = static_cast<char>(0xFF);

bool all_markers(const std::vector<char>& bytes) {
  return std::all_of(bytes.begin(), bytes.end(), [](char byte) { return byte == kMarker; });
}

}  // namespace

Tensor::Tensor(DType dtype, const std::vector<int64_t>& shape) : view_(nullptr, dtype, shape, {}) {
  memory_ = std::make_shared<std::vector<char>>(size() * size_of(dtype), kMarker);
  view_.data = memory_->data();
}

Tensor::Tensor(DType dtype, const std::vector<int64_t>& shape, Random& random, int dense_dims)
    : view_(nullptr, dtype, shape, {}) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  const int free_dims = view_.rank - dense_dims;
  for (int n = 1; n < free_dims; ++n) std::swap(order[n], order[random.between(0, n)]);
  int64_t extent = 1;
  for (int n = view_.rank - 1; n >= 0; --n) {
    view_.strides[order[n]] = extent + (n < free_dims ? random.pick({0, 0, 1, 3}) : 0);
    extent = view_.strides[order[n]] * std::max<int64_t>(1, shape[order[n]]);
  }
  const int64_t margin = random.between(64, 67);
  memory_ = std::make_shared<std::vector<char>>((extent + 2 * margin) * size_of(dtype), kMarker);
  view_.data = memory_->data() + margin * size_of(dtype);
}

int64_t Tensor::offset(int64_t element) const {
  int64_t total = 0;
  for (int d = view_.rank - 1; d >= 0; element /= view_.sizes[d--])
    total += element % view_.sizes[d] * view_.strides[d];
  return total;
}

char* Tensor::address(int64_t element) const { return view_.address() + offset(element) * size_of(view_.dtype); }
double Tensor::real(int64_t element) const { return read_float(view_, offset(element)); }
int64_t Tensor::integer(int64_t element) const { return read_int(view_, offset(element)); }
void Tensor::set_real(int64_t element, double value) const { write_float(view_, offset(element), value); }
void Tensor::set_bits(int64_t element, int64_t bits) const {
  std::memcpy(address(element), &bits, size_of(view_.dtype));
}

std::vector<double> Tensor::reals() const {
  std::vector<double> values(size());
  for (int64_t n = 0; n < std::ssize(values); ++n) values[n] = real(n);
  return values;
}

bool Tensor::markers_intact() const {
  std::vector<char> rest = *memory_;
  for (int64_t n = 0; n < size(); ++n) {
    std::fill_n(rest.begin() + (address(n) - memory_->data()), size_of(view_.dtype), kMarker);
  }
  return all_markers(rest);
}

bool Tensor::untouched() const { return all_markers(*memory_); }

}  // namespace tilewright::test
