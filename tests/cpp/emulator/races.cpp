#include "emulator/races.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace tilewright::emulator {
namespace {

using tw::emulator::Event;

void join(std::vector<uint32_t>& clock, const std::vector<uint32_t>& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t n = 0; n < other.size(); ++n) clock[n] = std::max(clock[n], other[n]);
}

std::string_view name_of(Event event) {
  static constexpr std::array kNames = {"a read", "a wgmma", "a write", "a tensor copy", "an atomic"};
  return kNames.at(static_cast<size_t>(event));
}

}  // namespace

RaceFinder::RaceFinder(int threads, std::span<const char> shared)
    : shared_(shared),
      shared_cells_(shared.size() / kCellBytes + 1),
      known_(threads, Clock(threads)),
      fenced_(threads) {}

void RaceFinder::start_block(int block) {
  block_ = block;
  for (Cell& cell : shared_cells_) cell.reads.clear(), cell.writes.clear();
  barriers_.clear();
  sync_block();
}

void RaceFinder::sync_block() { block_synced_ = now_++; }

void RaceFinder::sync_wave(int first_thread, int threads) {
  const auto wave = std::span(known_).subspan(first_thread, threads);
  for (const Clock& clock : wave.subspan(1)) join(wave[0], clock);
  std::fill_n(wave[0].begin() + first_thread, threads, now_++);
  std::ranges::fill(wave.subspan(1), wave[0]);
}

void RaceFinder::note(int thread, Event event, const void* address, size_t bytes) {
  Clock& known = known_[thread];
  switch (event) {
    case Event::Arrive: known[thread] = now_++; return join(barriers_[address].arrived, known);
    case Event::EndPhase: return join(barriers_[address].passed, barriers_[address].arrived);
    case Event::Pass: return join(known, barriers_[address].passed);
    case Event::Fence:
      known[thread] = now_++;
      for (size_t n = 0; n < known.size(); ++n) fenced_[n] = std::max({fenced_[n], known[n], block_synced_});
      return;
    default: break;
  }
  for (const char *at = static_cast<const char*>(address), *end = at + bytes; at < end;) {
    const auto first = static_cast<int>(std::bit_cast<uintptr_t>(at) % kCellBytes);
    const auto count = static_cast<int>(std::min<ptrdiff_t>(kCellBytes - first, end - at));
    access(at - first,
           {now_, block_, static_cast<int16_t>(thread), static_cast<uint16_t>(((1 << count) - 1) << first), event});
    at += count;
  }
}

bool RaceFinder::is_shared(const char* cell) const {
  return cell >= shared_.data() && cell < shared_.data() + shared_.size();
}

bool RaceFinder::ordered(const Access& earlier, const Access& later) const {
  return earlier.block == later.block &&
         (earlier.thread == later.thread ||
          earlier.time <= std::max(block_synced_, known_[later.thread][earlier.thread]));
}

void RaceFinder::access(const char* cell, const Access& access) {
  Cell& past = is_shared(cell) ? shared_cells_[(cell - shared_.data()) / kCellBytes] : global_cells_[cell];
  const bool reading = access.event <= Event::ProductRead;
  if (reading) {
    check_read(cell, past.writes, access);
  } else {
    check_write(cell, past.writes, access);
    check_write(cell, past.reads, access);
  }
  std::vector<Access>& list = reading ? past.reads : past.writes;
  if (!list.empty() && list.back().time == access.time && list.back().thread == access.thread &&
      list.back().event == access.event) {
    list.back().bytes |= access.bytes;
  } else {
    list.push_back(access);
  }
}

void RaceFinder::check_read(const char* cell, std::span<const Access> writes, const Access& read) {
  // The plain writes that remain for a byte all stored one value, so it is enough to follow any of them.
  int followed = 0;
  for (const Access& write : writes) {
    if (write.event != Event::Write || (write.bytes & read.bytes) == 0 || !ordered(write, read)) continue;
    if (read.event == Event::ProductRead && write.time > fenced_[write.thread])
      report(cell, write, read, "fence_async_proxy");
    followed |= write.bytes;
  }
  for (const Access& write : writes) {
    const int open = write.bytes & read.bytes & ~(write.event == Event::Write ? followed : 0);
    if (open != 0 && !ordered(write, read)) report(cell, write, read);
  }
}

void RaceFinder::check_write(const char* cell, std::vector<Access>& past, const Access& write) {
  for (Access& earlier : past) {
    if ((earlier.bytes & write.bytes) == 0 || (earlier.event == Event::Atomic && write.event == Event::Atomic))
      continue;
    if (ordered(earlier, write)) {
      // Other atomics pass an atomic unchecked, so they must still see what came before it.
      if (write.event != Event::Atomic) earlier.bytes &= ~write.bytes;
    } else if (write.event == Event::Write && earlier.event <= Event::Write) {
      Rewrite& rewrite = rewrites_.emplace_back(Rewrite{cell, {}, earlier, write});
      for (int n = 0; n < kCellBytes; ++n) rewrite.before[n] = (write.bytes >> n & 1) != 0 ? cell[n] : '\0';
    } else {
      report(cell, earlier, write);
    }
  }
  std::erase_if(past, [](const Access& earlier) { return earlier.bytes == 0; });
}

void RaceFinder::end_turn() {
  for (const auto& [cell, before, earlier, later] : rewrites_) {
    for (int n = 0; n < kCellBytes; ++n) {
      if (((earlier.bytes & later.bytes) >> n & 1) != 0 && cell[n] != before[n]) report(cell, earlier, later);
    }
  }
  rewrites_.clear();
}

void RaceFinder::report(const char* cell, const Access& earlier, const Access& later, std::string_view missing) {
  if (!problem_.empty()) return;
  const auto describe = [](const Access& access) {
    return concat(name_of(access.event), " by thread ", access.thread, " of block ", access.block);
  };
  const int first = std::countr_zero(static_cast<unsigned>(earlier.bytes & later.bytes));
  problem_ =
      concat("a race in ", is_shared(cell) ? concat("byte ", cell - shared_.data() + first, " of shared") : "global",
             " memory: no ", missing, " separates ", describe(earlier), " from ", describe(later));
}

}  // namespace tilewright::emulator
