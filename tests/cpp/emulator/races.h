// Finds accesses of two threads to the same bytes, one of them a write, that no barrier orders.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "emulator/device/emulator/machine.h"

namespace tilewright::emulator {

/// Watches one launch. Every synchronisation advances the time, and each thread knows up to which time every other
/// thread's accesses come before its own. Nothing orders two blocks.
class RaceFinder {
 public:
  RaceFinder(int threads, std::span<const char> shared);

  void start_block(int block);
  void note(int thread, tw::emulator::Event event, const void* address, size_t bytes);
  void sync_wave(int first_thread, int threads);
  void sync_block();
  /// Before another thread runs.
  void end_turn();

  /// Empty until a race is found.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  static constexpr int kCellBytes = 16;
  using Time = uint32_t;
  /// One time per thread.
  using Clock = std::vector<Time>;

  struct Access {
    Time time;
    int32_t block;
    int16_t thread;
    uint16_t bytes;  ///< A bit for each of the cell's.
    tw::emulator::Event event;
  };
  struct Cell {
    std::vector<Access> reads, writes;
  };
  /// What has arrived, and what had when its latest phase ended.
  struct Barrier {
    Clock arrived, passed;
  };
  /// An unordered write is harmless if it changes nothing, which shows only once it is done.
  struct Rewrite {
    const char* cell;
    std::array<char, kCellBytes> before;
    Access earlier, later;
  };

  void access(const char* cell, const Access& access);
  void check_read(const char* cell, std::span<const Access> writes, const Access& read);
  /// Also forgets the accesses that the write stands for from now on.
  void check_write(const char* cell, std::vector<Access>& past, const Access& write);
  [[nodiscard]] bool is_shared(const char* cell) const;
  [[nodiscard]] bool ordered(const Access& earlier, const Access& later) const;
  void report(const char* cell, const Access& earlier, const Access& later, std::string_view missing = "barrier");

  std::span<const char> shared_;
  std::vector<Cell> shared_cells_;
  std::unordered_map<const char*, Cell> global_cells_;
  std::unordered_map<const void*, Barrier> barriers_;
  std::vector<Clock> known_;
  /// Up to when each thread's writes are visible to wgmma.
  Clock fenced_;
  std::vector<Rewrite> rewrites_;
  Time now_ = 1;
  Time block_synced_ = 0;
  int block_ = 0;
  std::string problem_;
};

}  // namespace tilewright::emulator
