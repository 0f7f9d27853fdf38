// Copies between tensors' rows and the layouts that `multiply` reads and writes. Packing pads with zeros.
#pragma once

constexpr int kWordVectorElements = kLanes * kPack;

constexpr int words_in(int elements) { return (elements + kPack - 1) / kPack; }
constexpr int vectors_in(int elements) { return (elements + kLanes - 1) / kLanes; }

/// A row stride of an odd number of cache lines, so that walking down a column uses every cache set.
constexpr int padded_stride(int words) {
  constexpr int kLine = 64 / sizeof(Word);
  return ((words + kLine - 1) / kLine | 1) * kLine;
}

template <class T>
TILEWRIGHT_INLINE Words load_words(const T* from, int available) {
  if (available >= kWordVectorElements) [[likely]]
    return load_words(from);
  return load_words(Padded<T, kWordVectorElements>(from, available).values);
}

/// Rows are often short and far apart, which the hardware's prefetching does not follow.
template <class T>
TILEWRIGHT_INLINE void prefetch_ahead(const Rows& rows, int row) {
  constexpr int kDistance = 8;
  if (row + kDistance >= rows.count) return;
  const T* from = rows.row<T>(row + kDistance);
  for (int d = 0; d < rows.width; d += 64 / sizeof(T)) __builtin_prefetch(from + d);
}

/// to[row][word], with words along each row.
inline void pack_along(const Rows& rows, Word* to, ptrdiff_t stride) {
  visit_operand(rows.dtype, [&]<class T>(T) {
    const int width = rows.width;
    for (int r = 0; r < rows.count; ++r) {
      prefetch_ahead<T>(rows, r);
      const T* from = rows.row<T>(r);
      Word* row = to + r * stride;
      for (int d = 0; d < width; d += kWordVectorElements) store(row + d / kPack, load_words(from + d, width - d));
    }
  });
}

/// to[row / kPack][element], with words across rows.
inline void pack_across(const Rows& rows, Word* to, ptrdiff_t stride) {
  visit_operand(rows.dtype, [&]<class T>(T) {
    const int width = rows.width;
    for (int r = 0; r < rows.count; r += kPack) {
      const T* from[kPack];
      for (int p = 0; p < kPack; ++p) {
        prefetch_ahead<T>(rows, r + p);
        from[p] = r + p < rows.count ? rows.row<T>(r + p) : nullptr;
      }
      Word* row = to + r / kPack * stride;
      for (int d = 0; d < width; d += kLanes) {
        Reals group[kPack];
        TILEWRIGHT_UNROLL
        for (int p = 0; p < kPack; ++p) group[p] = from[p] != nullptr ? load_reals(from[p] + d, width - d) : Reals{};
        store(row + d, words_across(group));
      }
    }
  });
}

/// Rows turned into lanes: [panel][depth][lane].
template <class T>
struct Panels {
  T* data;
  ptrdiff_t panel_size;

  Panels(Arena& arena, int rows, int depth) : panel_size(ptrdiff_t{vectors_in(depth)} * kLanes * kPanelLanes) {
    data = arena.allocate<T>(ceil_div(rows, kPanelLanes) * panel_size);
  }

  T* operator[](int panel) const { return data + panel * panel_size; }
  [[nodiscard]] T* at(int row, int depth) const {
    return (*this)[row / kPanelLanes] + ptrdiff_t{depth} * kPanelLanes + row % kPanelLanes;
  }
  void clear(int rows) const { std::memset(data, 0, ceil_div(rows, kPanelLanes) * panel_size * sizeof(T)); }
};

/// The spare lanes of the last vector repeat the last row, so they compute nothing that a real row does not.
inline void pack_panels(const Rows& rows, const Panels<Word>& to) {
  visit_result(rows.dtype, [&]<class T>(T) {
    const int width = rows.width;
    for (int r = 0; r < rows.count; r += kLanes) {
      const T* from[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        prefetch_ahead<T>(rows, r + lane);
        from[lane] = rows.row<T>(std::min(r + lane, rows.count - 1));
      }
      for (int d = 0; d < width; d += kWordVectorElements) {
        Words square[kLanes];
        TILEWRIGHT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = load_words(from[lane] + d, width - d);
        transpose(square);
        Word* first = to.at(r, d / kPack);
        TILEWRIGHT_UNROLL
        for (int word = 0; word < kLanes; ++word) store(first + word * kPanelLanes, square[word]);
      }
    }
  });
}

/// Writes each row times its factor. A factor of zero gives zeros whatever the row holds.
inline void unpack_panels(const Panels<Real>& from, const Real* factors, const Rows& rows) {
  visit_result(rows.dtype, [&]<class T>(T) {
    const int width = rows.width;
    for (int r = 0; r < rows.count; r += kLanes) {
      const auto factor = load<Reals>(factors + r);
      const int count = std::min(kLanes, rows.count - r);
      for (int lane = 0; lane < count; ++lane) prefetch_ahead<T>(rows, r + lane);
      for (int d = 0; d < width; d += kLanes) {
        const Real* first = from.at(r, d);
        Reals square[kLanes];
        TILEWRIGHT_UNROLL
        for (int e = 0; e < kLanes; ++e)
          square[e] = factor == 0 ? Reals{} : load<Reals>(first + e * kPanelLanes) * factor;
        transpose(square);
        for (int lane = 0; lane < count; ++lane) store_reals(rows.row<T>(r + lane) + d, square[lane], width - d);
      }
    }
  });
}

/// The same from [row][element], with one factor.
inline void unpack_rows(const Real* from, ptrdiff_t stride, Real factor, const Rows& rows) {
  visit_result(rows.dtype, [&]<class T>(T) {
    const int width = rows.width;
    for (int r = 0; r < rows.count; ++r) {
      T* to = rows.row<T>(r);
      for (int d = 0; d < width; d += kLanes) {
        store_reals(to + d, factor == 0 ? Reals{} : load<Reals>(from + r * stride + d) * factor, width - d);
      }
    }
  });
}
