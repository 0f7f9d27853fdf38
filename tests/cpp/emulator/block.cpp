// A wave runs as far as it can before the next one starts, and blocks alternate between the two orders of waves and
// lanes. So a missing barrier shows as poison or as stale data.
#include "emulator/block.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "emulator/fiber.h"
#include "emulator/instructions.h"
#include "emulator/races.h"

namespace tilewright::emulator {
namespace {

using tw::emulator::Event;

constexpr int kMaxThreads = 1024;
constexpr int kMaxSharedBytes = 256 << 10;
constexpr int kMarginBytes = 4096;
constexpr int kCopyBytes = 16;
/// NaN in every floating-point format but e4m3fnuz.
constexpr int kPoison = 0xFF;
/// Rounds in which lanes only spin, after which they are taken to wait for ever.
constexpr int kPatience = 10'000;

enum class State : uint8_t { Ready, Paused, AtInstruction, AtBarrier, Done };

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Thread {
  FiberStack stack;
  void* place = nullptr;
  State state = State::Done;
  std::vector<Copy> copies;
  int groups = 0;
};

class Block {
 public:
  static Block& instance() {
    static auto& block = *new Block;
    return block;
  }

  void run(const tw::emulator::Entry& entry, const gpu::Launch& launch, const Card& card, int index) {
    entry_ = entry;
    launch_ = launch;
    card_ = card;
    problem_.clear();
    *entry.machine = &machine_;
    machine_.block = index;
    machine_.note = card.watched ? note : nullptr;
    if (index == 0) races_.reset();
    if (index == 0 && card.watched) races_.emplace(launch.threads, std::span(machine_.shared, launch.shared_bytes));
    if (races_) races_->start_block(index);
    std::memset(memory_.data(), kPoison, launch.shared_bytes + 2 * kMarginBytes);
    for (Thread& thread : threads()) {
      thread.place = thread.stack.start(run_thread);
      thread.state = State::Ready;
      thread.copies.clear();
    }
    for (int idle = 0; count(State::Done) < launch.threads;) {
      idle = run_round() ? 0 : idle + 1;
      require<std::runtime_error>(idle < kPatience, "deadlock: threads spin, and no earlier block will release them");
    }
    const auto poisoned = [](const char* margin) {
      return std::all_of(margin, margin + kMarginBytes, [](char byte) { return byte == static_cast<char>(kPoison); });
    };
    require<std::runtime_error>(poisoned(memory_.data()) && poisoned(machine_.shared + launch.shared_bytes),
                                "a write outside the ", launch.shared_bytes, " bytes of shared memory");
  }

 private:
  std::span<Thread> threads() { return std::span(threads_).first(launch_.threads); }
  int count(State state) { return static_cast<int>(std::ranges::count(threads(), state, &Thread::state)); }
  [[nodiscard]] int in_order(int n, int total) const { return machine_.block % 2 == 0 ? n : total - 1 - n; }

  /// Returns whether any thread did more than spin.
  bool run_round() {
    progressed_ = false;
    const int waves = launch_.threads / card_.wave_size;
    for (int n = 0; n < waves; ++n) run_wave(in_order(n, waves) * card_.wave_size);
    if (count(State::Paused) > 0) return progressed_;
    const auto stuck = std::ranges::find(threads(), State::AtInstruction, &Thread::state);
    require<std::runtime_error>(stuck == threads().end(), "deadlock: thread ", stuck - threads().begin(),
                                " waits at a cross-lane instruction that the rest of its wave never reaches");
    for (Thread& thread : threads()) {
      if (thread.state == State::AtBarrier) thread.state = State::Ready;
    }
    if (races_) races_->sync_block();
    return true;
  }

  void run_wave(int first) {
    const auto wave = std::span(threads_).subspan(first, card_.wave_size);
    first_thread_ = first;
    while (true) {
      turn_ = 0;
      pass_turn(&scheduler_);
      if (!problem_.empty()) fail<std::runtime_error>(problem_, ", in thread ", machine_.thread);
      if (races_ && !races_->problem().empty()) fail<std::runtime_error>(races_->problem());
      if (std::ranges::count(wave, State::AtInstruction, &Thread::state) < card_.wave_size) return;
      execute_together(std::span(requests_).subspan(first, card_.wave_size));
      for (Thread& thread : wave) thread.state = State::Ready;
    }
  }

  void execute_together(std::span<Request> wave) {
    const Instruction instruction = wave.front().instruction;
    const bool loads = instruction == Instruction::Ldmatrix || instruction == Instruction::LdmatrixTransposed;
    for (int thread = first_thread_; const Request& lane : wave) {
      require<std::runtime_error>(lane.instruction == instruction, "lanes of a wave are at different instructions");
      require<std::runtime_error>(!loads || is_shared_chunk(lane.a),
                                  "ldmatrix of a row that is misaligned or outside shared memory");
      if (races_ && loads) races_->note(thread++, Event::Read, lane.a, kCopyBytes);
    }
    if (races_ && instruction == Instruction::SyncWave) races_->sync_wave(first_thread_, card_.wave_size);
    if ((card_.faulty && is_matrix_product(instruction)) || (card_.faulty_fp8 && is_fp8_product(instruction)))
      std::swap(wave[1].c, wave[2].c);
    execute(wave);
  }

  [[nodiscard]] bool is_shared_chunk(const void* address) const {
    const auto offset = static_cast<const char*>(address) - machine_.shared;
    return offset >= 0 && offset + kCopyBytes <= launch_.shared_bytes && offset % kCopyBytes == 0;
  }

  /// To the wave's next lane that can run, or after the last to the scheduler.
  void pass_turn(void** from) {
    while (turn_ < card_.wave_size) {
      machine_.thread = first_thread_ + in_order(turn_++, card_.wave_size);
      if (current().state <= State::Paused) return tilewright_switch_fiber(from, current().place);
    }
    if (from != &scheduler_) tilewright_switch_fiber(from, scheduler_);
  }

  // The rest runs on fibers, and so must not throw.

  Thread& current() { return threads_[machine_.thread]; }

  void suspend(State state) {
    // A wave may well vote or shuffle as it spins.
    progressed_ = progressed_ || state >= State::AtBarrier;
    current().state = state;
    if (races_) races_->end_turn();
    pass_turn(&current().place);
  }

  static void run_thread() {
    Block& block = instance();
    block.entry_.run(block.launch_.argument);
    block.suspend(State::Done);
  }

  static void stop(const char* problem, const char* file, int line) {
    Block& block = instance();
    block.problem_ =
        file == nullptr ? problem : concat(problem, " at ", std::filesystem::path(file).filename().native(), ":", line);
    tilewright_switch_fiber(&block.current().place, block.scheduler_);
  }

  static void note(Event event, const void* address, size_t bytes) {
    Block& block = instance();
    const auto offset_in = [&](const void* first) {
      return static_cast<size_t>(static_cast<const char*>(address) - static_cast<const char*>(first));
    };
    if (!block.races_ || block.current().stack.holds(address) || offset_in(&block.machine_) < sizeof(block.machine_) ||
        offset_in(block.launch_.argument) < block.launch_.argument_bytes) {
      return;
    }
    if (offset_in(block.memory_.data()) < block.memory_.size() &&
        offset_in(block.machine_.shared) > block.launch_.shared_bytes - bytes) {
      stop("an access outside shared memory", nullptr, 0);
    }
    block.races_->note(block.machine_.thread, event, address, bytes);
  }

  static void request(const Request& request) {
    Block& block = instance();
    block.requests_[block.machine_.thread] = request;
    block.suspend(State::AtInstruction);
  }

  /// The copy may land at any time before its wait, so until then the old contents count as lost.
  static void start_copy(void* shared, const void* global) {
    Block& block = instance();
    if (!block.is_shared_chunk(shared))
      stop("copy_async to a place that is misaligned or outside shared memory", nullptr, 0);
    if (reinterpret_cast<uintptr_t>(global) % kCopyBytes != 0) stop("copy_async from a misaligned place", nullptr, 0);
    note(Event::Write, shared, kCopyBytes);
    if (global != nullptr) note(Event::Read, global, kCopyBytes);
    std::memset(shared, kPoison, kCopyBytes);
    block.current().copies.push_back({shared, global, block.current().groups});
  }

  static void finish_copies(int pending) {
    static constexpr std::array<char, kCopyBytes> kZeros{};
    Thread& thread = instance().current();
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group < thread.groups - pending; ++copy) {
      note(Event::Write, copy->to, kCopyBytes);
      std::memcpy(copy->to, copy->from != nullptr ? copy->from : kZeros.data(), kCopyBytes);
    }
    thread.copies.erase(thread.copies.begin(), copy);
  }

  alignas(1024) std::array<char, kMaxSharedBytes + 2 * kMarginBytes> memory_{};
  tw::emulator::Machine machine_{.shared = memory_.data() + kMarginBytes,
                                 .execute = request,
                                 .sync_block = [] { instance().suspend(State::AtBarrier); },
                                 .pause = [] { instance().suspend(State::Paused); },
                                 .copy_async = start_copy,
                                 .commit_copies = [] { ++instance().current().groups; },
                                 .wait_copies = finish_copies,
                                 .fail = stop};
  std::array<Thread, kMaxThreads> threads_;
  std::array<Request, kMaxThreads> requests_{};
  tw::emulator::Entry entry_{};
  gpu::Launch launch_{};
  Card card_{};
  void* scheduler_ = nullptr;
  int first_thread_ = 0;
  int turn_ = 0;
  bool progressed_ = false;
  std::string problem_;
  std::optional<RaceFinder> races_;
};

}  // namespace

void run_blocks(const tw::emulator::Entry& entry, const gpu::Launch& launch, const Card& card) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (int block = 0; block < launch.blocks; ++block) {
    try {
      Block::instance().run(entry, launch, card, block);
    } catch (const std::runtime_error& error) {
      fail<std::runtime_error>("block ", block, ": ", error.what());
    }
  }
}

}  // namespace tilewright::emulator
