#include "cpu/attention/term_bounds.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "core/scalar.h"

namespace tilewright::cpu {
namespace {

/// As unsigned numbers, masks order false before true.
using Mask = uint32_t;

template <class From>
using Stored = std::conditional_t<std::is_same_v<From, int32_t>, int64_t, From>;

template <class Visitor>
void visit_term(expr::Type type, int bytes, const Visitor& visit) {
  if (type == expr::Type::Bool) return visit(Mask{});
  if (type == expr::Type::Int) return bytes == 8 ? visit(int64_t{}) : visit(int32_t{});
  return bytes == 8 ? visit(double{}) : visit(float{});
}

template <class From>
void reduce(const From* lows, const From* highs, int count, Stored<From>& low, Stored<From>& high) {
  From least = lows[0];
  From greatest = highs[0];
  for (int n = 0; n < count; ++n) {
    least = std::min(least, lows[n]);
    greatest = std::max(greatest, highs[n]);
    if constexpr (std::is_floating_point_v<From>) {
      if (std::isnan(lows[n])) least = greatest = lows[n];
    }
  }
  low = least;
  high = greatest;
}

}  // namespace

TermBounds::TermBounds(const Machine& terms, int64_t groups, Arena& arena)
    : terms_(terms), groups_(round_up(groups, terms.lanes())), data_(arena.allocate(slots() * groups_ * 8)) {}

void TermBounds::summarise(int64_t first, int count, int group_size) const {
  for (int term = 0; term < terms_.outputs(); ++term) {
    visit_term(terms_.output_type(term), terms_.output_bytes(term), [&]<class T>(T) {
      const T* values = terms_.output<T>(term);
      auto* low = reinterpret_cast<Stored<T>*>(at(2 * term, first));
      auto* high = reinterpret_cast<Stored<T>*>(at(2 * term + 1, first));
      for (int n = 0; n < count; n += group_size) {
        reduce(values + n, values + n, std::min(group_size, count - n), *low++, *high++);
      }
    });
  }
}

void TermBounds::merge(int64_t group, const TermBounds& parts, int64_t first_part, int count) const {
  for (int term = 0; term < terms_.outputs(); ++term) {
    visit_term(terms_.output_type(term), bytes(term), [&]<class T>(T) {
      const auto end = [&](const TermBounds& bounds, int which, int64_t index) {
        return reinterpret_cast<Stored<T>*>(bounds.at(2 * term + which, index));
      };
      reduce(end(parts, 0, first_part), end(parts, 1, first_part), count, *end(*this, 0, group), *end(*this, 1, group));
    });
  }
}

void TermBounds::pad(int64_t end) const {
  const int64_t spare = round_up(end, terms_.lanes()) - end;
  for (int slot = 0; slot < slots(); ++slot) {
    visit_term(terms_.output_type(slot / 2), bytes(slot / 2), [&]<class T>(T) {
      T* first = reinterpret_cast<T*>(at(slot, end));
      std::fill_n(first, spare, T{first[-1]});
    });
  }
}

}  // namespace tilewright::cpu
