// The persistent kernel behind every Hopper product. A Form says what a tile is, and how it is loaded and multiplied.
//
// The producing group's first wave describes tiles ahead of time, its second starts tensor copies, and the last two
// gather rows. With Form::kAlternates the consuming groups take whole tiles in turn, so that one's epilogue hides under
// the other's products. Otherwise they share each tile, and hide each other's work within the main loop.
#pragma once

#include "hopper/panels.h"
#include "matmul/epilogue.h"
#include "matmul/schedule.h"
// After the types that it uses.
#include "hopper/matmul_arguments.h"

namespace tw::hopper {

inline constexpr int kGatherWaves = 2;

struct MatmulTile {
  RowTile pairs;
  int row;  ///< Of an outer product's result
  int column;
  int steps;  ///< Along the depth. Negative after the last tile.
};

/// A wave starts to copy 32 rows, of which each lane names one. Negative ones, and bytes past `width`, become zeros.
template <class T, int Rows, int Width>
TW_DEVICE void gather_rows(const Panels<T, Rows, Width>& to, int first_row, const tw::Matrix& from, int own_row,
                           int first_column) {
  constexpr int kColumns = kPanelRowBytes / sizeof(T);
  const auto lane = static_cast<uint32_t>(lane_index());
  const int column = lane % 8 * (kColumns / 8);
  const char* first = from.data + static_cast<uint32_t>((first_column + column) * sizeof(T));
  // The swizzle repeats every 8 rows, so all other places follow from two.
  Chunk* const places[2] = {&to.chunk(first_row + lane / 8, column), &to.chunk(first_row + lane / 8 + 4, column)};
  int rows[8];
  TW_UNROLL
  for (int n = 0; n < 8; ++n) rows[n] = shuffle(own_row, 4 * n + lane / 8);
  TW_UNROLL
  for (int n = 0; n < 8; ++n) {
    const char* row = first + uint64_t{static_cast<uint32_t>(rows[n])} * static_cast<uint32_t>(from.row_step);
    TW_UNROLL
    for (int panel = 0; panel < Width / kColumns; ++panel) {
      copy_async(places[n % 2] + (n / 2 * 8 * kPanelRowBytes + panel * to.kPanelBytes) / sizeof(Chunk),
                 row + panel * kPanelRowBytes, rows[n] >= 0 && first_column + column + panel * kColumns < from.width);
    }
  }
}

template <class Form>
class MatmulPipeline {
 public:
  TW_DEVICE MatmulPipeline(const typename Form::Arguments& arguments, char* shared)
      : form_(arguments, shared),
        staging_(take<float>(shared, kConsumers * kGroupWaves * Form::kStagingFloats)),
        notes_(take<Note>(shared, kNotes)),
        note_ring_(shared),
        ring_(shared) {}

  TW_DEVICE void run() const {
    specialise<kGroupWaves>(
        [&](int wave) {
          if (wave == 0) {
            describe();
          } else if (wave == 1) {
            copy_tensors();
          } else if constexpr (Form::kGathers) {
            gather(wave - 2);
          }
        },
        [&](int group) { consume(group); });
  }

 private:
  static constexpr int kNotes = Form::kAlternates ? 4 : 2;
  static constexpr int kReaders = (Form::kAlternates ? 1 : kConsumers) * kGroupWaves;

  struct Note {
    Slot slots[kMatmulRows];
    MatmulTile tile;
    uint32_t first_step;
  };

  template <class T>
  static TW_DEVICE T* take(char*& shared, int count) {
    shared += count * sizeof(T);
    return reinterpret_cast<T*>(shared) - count;
  }

  TW_DEVICE void describe() const {
    uint32_t round = 0;
    uint32_t step = 0;
    const auto publish = [&](const MatmulTile& tile) {
      note_ring_.await_free(round);
      Note& note = notes_[note_ring_.stage(round)];
      if (tile.steps >= 0) form_.find_slots(tile, note.slots);
      sync_wave();
      if (lane_index() == 0) {
        note.tile = tile;
        note.first_step = step;
        barrier_arrive(note_ring_.full(round));
      }
      ++round;
      step += tile.steps;
    };
    TW_NO_UNROLL
    for (int number = block_index(); number < form_.h.tiles; number += form_.h.resident_blocks) {
      const MatmulTile tile = form_.tile(number);
      if (tile.steps >= 0) publish(tile);
    }
    publish({.steps = -1});
    if (Form::kAlternates) publish({.steps = -2});
  }

  /// Calls `visit(note, tile, first step)` for every `stride`th tile. Returns the `steps` of the note after them.
  template <class Visitor>
  TW_DEVICE int for_each_tile(uint32_t round, int stride, Visitor visit) const {
    TW_NO_UNROLL
    for (;; round += stride) {
      note_ring_.await_full(round);
      const Note& note = notes_[note_ring_.stage(round)];
      const int steps = shuffle(note.tile.steps, 0);
      if (steps < 0) return steps;
      visit(note, steps, shuffle(note.first_step, 0));
      note_ring_.release(round);
    }
  }

  TW_DEVICE void copy_tensors() const {
    for_each_tile(0, 1, [&](const Note& note, int steps, uint32_t step) {
      const MatmulTile tile = note.tile;
      TW_NO_UNROLL
      for (int n = 0; n < steps; ++n, ++step) {
        ring_.await_free(step);
        sync_wave();
        if (lane_index() == 0) form_.copy_tensors(tile, n, ring_.stage(step), ring_.full(step));
      }
    });
  }

  TW_DEVICE void gather(int wave) const {
    for_each_tile(0, 1, [&](const Note& note, int steps, uint32_t step) {
      typename Form::Gatherer gatherer(form_, note.tile, note.slots, wave);
      TW_NO_UNROLL
      for (int n = 0; n < steps; ++n, ++step) {
        ring_.await_free(step);
        gatherer.copy(form_, n, ring_.stage(step));
        barrier_arrive_after_copies(ring_.full(step));
      }
    });
    commit_copies();
    wait_copies<0>();
  }

  TW_DEVICE void consume(int group) const {
    float* staging = staging_ + first_wave_row() / kTileSize * Form::kStagingFloats;
    if (Form::kAlternates && group == 1) pass_turn(group);
    const int end =
        for_each_tile(Form::kAlternates ? group : 0, Form::kAlternates ? kConsumers : 1,
                      [&](const Note& note, int steps, uint32_t first) {
                        auto sums = form_.begin(note.tile, note.slots, group);
                        // The turns also keep a group from waiting on a stage a whole round early.
                        if (Form::kAlternates) take_turn(group);
                        with_flag(form_.is_tall(note.tile), [&](auto tall) {
                          TW_NO_UNROLL
                          for (int n = 0; n < steps; ++n) {
                            ring_.await_full(first + n);

                            if (Form::kGathers) fence_async_proxy();

                            form_.template multiply<tall.kValue>(sums, note.tile, n, ring_.stage(first + n), group);
                            if constexpr (Form::kAlternates) {
                              wgmma_wait<1>();
                              if (n > 0) ring_.release(first + n - 1);
                            } else {
                              ring_.release(first + n);
                            }
                          }
                          if constexpr (Form::kAlternates) {
                            pass_turn(group);
                            wgmma_wait<0>();
                            pin(sums.tiles[0]);
                            pin(sums.tiles[1]);
                            if (steps > 0) ring_.release(first + steps - 1);
                          }
                        });
                        form_.finish(sums, note.tile, note.slots, staging, group);
                      });
    if (Form::kAlternates && end == -1) take_turn(group);
  }

  Form form_;
  float* staging_;
  Note* notes_;
  Ring<kNotes, 1, kReaders + 1 + (Form::kGathers ? kGatherWaves : 0)> note_ring_;
  Ring<Form::kStages, 1 + (Form::kGathers ? kGatherWaves * kWaveSize : 0), kReaders> ring_;
};

/// A group's sums: two halves of 64 rows, of which each wave has 16.
template <int Columns>
struct GroupSums {
  Tile tiles[2][Columns / kTileSize];

  static TW_DEVICE int row(int half) { return half * kGroupRows + first_wave_row() % kGroupRows; }
};

}  // namespace tw::hopper
