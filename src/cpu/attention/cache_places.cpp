#include "core/error.h"
#include "core/scalar.h"
#include "cpu/attention/cache.h"

namespace tilewright::cpu {
namespace {

template <class... Parts>
void in_range(bool condition, const Parts&... parts) {
  require<std::out_of_range>(condition, "append_cache: ", parts...);
}

int64_t entry(const TensorView& list, int64_t index, std::string_view name, int64_t low, int64_t high) {
  const int64_t value = read_int(list, list.offset(index));
  in_range(value >= low && value <= high, name, "[", index, "] is ", value, ", but must lie in [", low, ", ", high,
           "]");
  return value;
}

/// The rows that one sequence has in a tensor laid out like the key.
struct Tokens {
  int64_t batch;
  int64_t begin;
  int64_t count;
};

Tokens tokens_of(const CacheAppend& in, const TensorView& rows, int64_t sequence) {
  if (!in.offsets) return {sequence, 0, rows.sizes[2]};
  const int64_t begin = entry(in.offsets, sequence, "offsets", 0, rows.sizes[2]);
  return {0, begin, entry(in.offsets, sequence + 1, "offsets", begin, rows.sizes[2]) - begin};
}

int64_t page_of(const CacheAppend& in, int64_t sequence, int64_t column) {
  if (!in.page_table) return sequence;
  const int64_t page = read_int(in.page_table, in.page_table.offset(sequence, column));
  in_range(page >= 0 && page < in.key_cache.sizes[0], "page_table[", sequence, ",", column, "] is ", page,
           ", but key_cache has ", in.key_cache.sizes[0], " pages");
  return page;
}

void place_by_slots(const CacheAppend& in, std::vector<Move>& moves) {
  const int64_t page_size = in.key_cache.sizes[2];
  const int64_t capacity = in.key_cache.sizes[0] * page_size;
  for (int64_t b = 0; b < in.key.sizes[0]; ++b) {
    for (int64_t t = 0; t < in.key.sizes[2]; ++t) {
      const int64_t slot = read_int(in.slots, in.slots.offset(b, t));
      in_range(slot < capacity, "slots[", b, ",", t, "] is ", slot, ", but key_cache has ", capacity, " slots");
      if (slot >= 0) moves.push_back({b, t, slot / page_size, slot % page_size, 0});
    }
  }
}

void place_after_lengths(const CacheAppend& in, std::vector<Move>& moves) {
  const int64_t page_size = in.key_cache.sizes[2];
  const int64_t capacity = page_size * (in.page_table ? in.page_table.sizes[1] : 1);
  for (int64_t n = 0; n < in.key_lengths.sizes[0]; ++n) {
    const Tokens tokens = tokens_of(in, in.key, n);
    const int64_t used = entry(in.key_lengths, n, "key_lengths", 0, capacity);
    in_range(used + tokens.count <= capacity, "key_lengths[", n, "] is ", used, ", so ", tokens.count,
             " more keys would pass the end of the cache's ", capacity, " slots");
    // The pages in use are checked too, so that the attention that follows cannot refuse them after the write.
    const int64_t start = in.key_starts ? entry(in.key_starts, n, "key_starts", 0, used + tokens.count) : 0;
    for (int64_t slot = start; slot < used; slot = round_up(slot + 1, page_size)) page_of(in, n, slot / page_size);
    for (int64_t t = 0; t < tokens.count; ++t) {
      const int64_t slot = used + t;
      moves.push_back({tokens.batch, tokens.begin + t, page_of(in, n, slot / page_size), slot % page_size, slot});
    }
  }
}

/// Takes the positions from `given` if there is such a list, and checks them against the tables.
void settle_positions(const Rotation& rotation, const TensorView& given, std::string_view name,
                      std::vector<Move>& moves) {
  for (Move& move : moves) {
    if (given) move.position = read_int(given, given.offset(move.batch, move.token));
    in_range(move.position >= 0 && move.position < rotation.cos.sizes[0], name, "[", move.batch, ",:,", move.token,
             "] has position ", move.position, ", but cos and sin have ", rotation.cos.sizes[0], " rows");
  }
}

}  // namespace

std::vector<Move> place_keys(const CacheAppend& in) {
  std::vector<Move> moves;
  moves.reserve(in.key.sizes[0] * in.key.sizes[2]);
  if (in.slots) {
    place_by_slots(in, moves);
  } else {
    place_after_lengths(in, moves);
  }
  if (in.rotation.cos) settle_positions(in.rotation, in.rotation.positions, "key", moves);
  return moves;
}

std::vector<Move> place_queries(const CacheAppend& in) {
  std::vector<Move> moves;
  moves.reserve(in.query.sizes[0] * in.query.sizes[2]);
  for (int64_t n = 0; n < (in.slots ? in.query : in.key_lengths).sizes[0]; ++n) {
    const Tokens tokens = tokens_of(in, in.query, n);
    const int64_t used = in.slots ? 0 : read_int(in.key_lengths, in.key_lengths.offset(n));
    for (int64_t t = tokens.begin; t < tokens.begin + tokens.count; ++t) {
      moves.push_back({tokens.batch, t, tokens.batch, t, used + t - tokens.begin});
    }
  }
  const Rotation& rotation = in.rotation;
  settle_positions(rotation, rotation.query_positions ? rotation.query_positions : rotation.positions, "query", moves);
  return moves;
}

}  // namespace tilewright::cpu
