// Kernels see only dense rows. Those with other strides pass through a buffer.
#pragma once

namespace rows {

template <class V, size_t... Lane>
TILEWRIGHT_INLINE V even_lanes(V low, V high, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(low, high, 2 * Lane...);
}

template <class T>
[[gnu::noinline]] void copy_strided(void* to, int64_t to_step, const void* from, int64_t from_step, int64_t count) {
  using Raw = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  constexpr int kCount = kVectorBytes / sizeof(T);
  using V = Vector<Raw, kCount>;
  auto* target = static_cast<char*>(to);
  const auto* source = static_cast<const char*>(from);
  if (to_step == sizeof(T) && from_step == 0) {
    // The gradient of a sum is one number, repeated.
    const auto value = splat<V>(load<Raw>(source));
    for (; count >= kCount; count -= kCount, target += sizeof(V)) store(target, value);
  } else if (to_step == sizeof(T) && from_step == 2 * sizeof(T)) {
    // Interleaved halves. The last vector would end past the last element.
    for (; count > kCount; count -= kCount, target += sizeof(V), source += 2 * sizeof(V)) {
      store(target, even_lanes(load<V>(source), load<V>(source + sizeof(V)), std::make_index_sequence<kCount>{}));
    }
  }
  TILEWRIGHT_PRAGMA(GCC unroll 4)
  for (int64_t n = 0; n < count; ++n) std::memcpy(target + n * to_step, source + n * from_step, sizeof(T));
}

/// One operand's way in or out, for up to `capacity` elements at a time.
template <class T>
class Stage {
 public:
  Stage(const RowLayout::Operand& operand, int64_t capacity, Arena& arena)
      : step_(operand.element_step),
        buffer_(operand.data == nullptr || operand.is_dense() ? nullptr : arena.allocate<T>(capacity)) {}

  TILEWRIGHT_INLINE const T* read(const char* row, int64_t first, int64_t count) const {
    if (buffer_ == nullptr) return reinterpret_cast<const T*>(row) + first;
    copy_strided<T>(buffer_, sizeof(T), row + first * step_, step_, count);
    return buffer_;
  }

  [[nodiscard]] bool is_buffered() const { return buffer_ != nullptr; }

  /// Where to put elements before `commit`.
  TILEWRIGHT_INLINE T* target(char* row, int64_t first) const {
    return buffer_ == nullptr ? reinterpret_cast<T*>(row) + first : buffer_;
  }

  TILEWRIGHT_INLINE void commit(char* row, int64_t first, int64_t count) const {
    if (buffer_ != nullptr) copy_strided<T>(row + first * step_, step_, buffer_, sizeof(T), count);
  }

 private:
  int64_t step_;
  T* buffer_;
};

/// Visits the pieces of the rows in order.
template <int Operands>
struct PieceCursor {
  PieceCursor(const RowLayout& layout, int64_t piece)
      : width(layout.width),
        row(layout, piece / ceil_div(width, kPiece)),
        first(piece % ceil_div(width, kPiece) * kPiece) {}

  [[nodiscard]] TILEWRIGHT_INLINE int count() const {
    return static_cast<int>(std::min<int64_t>(kPiece, width - first));
  }

  TILEWRIGHT_INLINE void next() {
    first += kPiece;
    if (first < width) return;
    first = 0;
    row.next();
  }

  int64_t width;
  RowCursor<Operands> row;
  int64_t first;
};

}  // namespace rows
