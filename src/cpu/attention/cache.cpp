#include "cpu/attention/cache.h"

#include <array>

#include "core/error.h"
#include "core/float8.h"
#include "core/parallel.h"
#include "cpu/attention/sequences.h"
#include "tilewright/attention.h"

namespace tilewright::cpu {
namespace {

/// Elements that pay for waking one more thread.
constexpr int64_t kElementsPerThread = 1 << 15;

/// The rows of one tensor on their way to another.
struct Transfer {
  const TensorView* source;
  const TensorView* destination;
  std::span<const Move> moves;
  const Rotation* rotation;
  double scale;
};

template <class To, class From>
void assign(To& to, From value) {
  to = static_cast<To>(value);
}
template <DType Flavour, class From>
void assign(Float8<Flavour>& to, From value) {
  to = saturate_to<Flavour>(static_cast<float>(value));
}

template <class To, class From>
void copy_elements(const From* from, int64_t from_step, To* to, int64_t to_step, int64_t count) {
  if (from_step == 1 && to_step == 1) {
    for (int64_t n = 0; n < count; ++n) assign(to[n], from[n]);
  } else {
    for (int64_t n = 0; n < count; ++n) assign(to[n * to_step], from[n * from_step]);
  }
}

template <class Real>
void read_row(const TensorView& tensor, int64_t offset, Real* row) {
  const int last = tensor.rank - 1;
  visit_writable(tensor.dtype, [&]<class T>(T) {
    copy_elements(static_cast<const T*>(tensor.data) + offset, tensor.strides[last], row, 1, tensor.sizes[last]);
  });
}

/// A row of a 5-D tensor lies in several pieces.
template <class To, class From>
void write_row(const From* row, int64_t step, const TensorView& tensor, int64_t offset) {
  const int last = tensor.rank - 1;
  for (int64_t piece = 0; piece < (last == 4 ? tensor.sizes[3] : 1); ++piece) {
    copy_elements(row + piece * tensor.sizes[last] * step, step,
                  static_cast<To*>(tensor.data) + offset + piece * tensor.strides[3], tensor.strides[last],
                  tensor.sizes[last]);
  }
}

template <class Real>
void rotate(const Rotation& rotation, int64_t position, Real* row) {
  std::array<Real, kMaxHeadSize / 2> cos;
  std::array<Real, kMaxHeadSize / 2> sin;
  read_row(rotation.cos, rotation.cos.offset(position), cos.data());
  read_row(rotation.sin, rotation.sin.offset(position), sin.data());
  const int64_t pairs = rotation.cos.sizes[1];
  const auto turn = [&](int64_t n, Real& x, Real& y) {
    const Real first = x * cos[n] - y * sin[n];
    y = x * sin[n] + y * cos[n];
    x = first;
  };
  if (rotation.interleaved) {
    for (int64_t n = 0; n < pairs; ++n) turn(n, row[2 * n], row[2 * n + 1]);
  } else {
    for (int64_t n = 0; n < pairs; ++n) turn(n, row[n], row[n + pairs]);
  }
}

template <class Real>
void convert_head(const Transfer& transfer, int64_t head) {
  const auto& [source, destination, moves, rotation, scale] = transfer;
  std::array<Real, kMaxHeadSize> row;
  for (const Move& move : moves) {
    read_row(*source, source->offset(move.batch, head, move.token), row.data());
    if (rotation != nullptr) rotate(*rotation, move.position, row.data());
    if (scale != 1) {
      for (Real& element : std::span(row).first(source->sizes[3])) element /= static_cast<Real>(scale);
    }
    const TensorView& to = *destination;
    visit_floating(to.dtype,
                   [&]<class T>(T) { write_row<T>(row.data(), 1, to, to.offset(move.page, head, move.slot)); });
  }
}

void transfer_head(const Transfer& transfer, int64_t head) {
  const TensorView& from = *transfer.source;
  const TensorView& to = *transfer.destination;
  if (transfer.rotation != nullptr || transfer.scale != 1 || from.dtype != to.dtype) {
    return from.dtype == DType::Float64 ? convert_head<double>(transfer, head) : convert_head<float>(transfer, head);
  }
  visit_writable(from.dtype, [&]<class T>(T) {
    for (const Move& move : transfer.moves) {
      write_row<T>(static_cast<const T*>(from.data) + from.offset(move.batch, head, move.token), from.strides[3], to,
                   to.offset(move.page, head, move.slot));
    }
  });
}

double scale_of(const TensorView& tensor, std::string_view name) {
  const double scale = tensor ? read_float(tensor, 0) : 1;
  require(scale > 0 && std::isfinite(scale), "append_cache: ", name, " must be positive and finite, but is ", scale);
  return scale;
}

}  // namespace

void append_cache(const CacheAppend& in, const Context& context) {
  const std::vector<Move> keys = place_keys(in);
  const std::vector<Move> queries = in.rotated_query ? place_queries(in) : std::vector<Move>();
  const Rotation* rotation = in.rotation.cos ? &in.rotation : nullptr;
  const std::array transfers = {
      Transfer{&in.key, &in.key_cache, keys, rotation, scale_of(in.key_scale, "key_scale")},
      Transfer{&in.value, &in.value_cache, keys, nullptr, scale_of(in.value_scale, "value_scale")},
      Transfer{&in.query, &in.rotated_query, queries, rotation, 1}};
  if (in.rotated_query && in.offsets) {
    fill_positions(in.rotated_query, 0, queries.empty() ? 0 : queries.front().token, 0);
    fill_positions(in.rotated_query, queries.empty() ? 0 : queries.back().token + 1, in.query.sizes[2], 0);
  }

  // A task is a whole head, so that tokens with the same slot are written in order.
  const int64_t heads = in.key.sizes[1];
  const int64_t query_heads = in.rotated_query ? in.query.sizes[1] : 0;
  const int64_t elements = (2 * heads * std::ssize(keys) + query_heads * std::ssize(queries)) * in.key.sizes[3];
  TaskQueue tasks(2 * heads + query_heads);
  const int64_t wanted = elements / kElementsPerThread;
  tasks.drain(context, wanted < 2 ? 1 : static_cast<int>(std::min<int64_t>(wanted, thread_count(context))), [&] {
    while (const auto task = tasks.next()) {
      const int64_t which = std::min<int64_t>(*task / heads, 2);
      transfer_head(transfers.at(which), *task - which * heads);
    }
  });
}

}  // namespace tilewright::cpu
