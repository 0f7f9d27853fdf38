// An activation's result for each of the 65536 values of bf16. Real data meets a few thousand of them, which stay in
// the first-level cache, so looking up beats computing. The interpreter fills the table, so the bits are the same.
#pragma once

namespace rows {

struct BlockSlopes {
  Block value;
  Block by_gate;
  Block by_up;
};

template <std::same_as<BFloat16> T>
class GateTable {
  static constexpr int kEntries = 1 << 16;
  static constexpr int kStep = GateMachine::kCapacity;

 public:
  /// The definition keeps the entries, so they must not depend on any number. Short runs would find them cold.
  static bool pays(const Function& activation, int64_t elements) {
    const auto is_costly = [](const expr::Node& node) {
      using expr::Op;
      return (node.op >= Op::Sqrt && node.op <= Op::Erf) || node.op == Op::Pow || node.op == Op::Logistic;
    };
    return elements >= kEntries && activation.parameters.floats.empty() &&
           std::ranges::any_of(activation.definition->program().nodes, is_costly);
  }

  GateTable(const Function& activation, GateMachine& machine, bool with_slopes)
      : entries_(reinterpret_cast<const Real*>(
            activation.definition
                ->derived<Entries>({with_slopes ? 1 : 0}, [&] { return Entries(machine, with_slopes); })
                .memory.data())) {}

  TILEWRIGHT_INLINE Block values(const T* input, Whole /*count*/) const { return pick<float, kLanes>(input); }

  TILEWRIGHT_INLINE BlockSlopes slopes(const T* input, Whole /*count*/) const {
    const Block low = pick<double, kLanes / 2>(input);
    const Block high = pick<double, kLanes / 2>(input + kLanes);
    const Block even = reorder<false, true>({low.first, high.first});
    const Block odd = reorder<false, true>({low.second, high.second});
    return {Block{even.first, odd.first}, Block{even.second, odd.second}, Block{}};
  }

  [[gnu::noinline]] Block values(const T* input, int count) const {
    return values(Padded<T, kBlock>(input, count).values, Whole{});
  }

  [[gnu::noinline]] BlockSlopes slopes(const T* input, int count) const {
    return slopes(Padded<T, kBlock>(input, count).values, Whole{});
  }

 private:
  /// An entry is the rounded value, or else the exact one followed by its slope.
  struct Entries {
    Entries(GateMachine& machine, bool with_slopes) : memory((with_slopes ? 2 : 1) * sizeof(Real) * kEntries) {
      auto* entries = reinterpret_cast<Real*>(memory.data());
      Real inputs[kStep];
      for (int64_t first = 0; first < kEntries; first += kStep) {
        for (int n = 0; n < kStep; ++n) inputs[n] = std::bit_cast<float>(static_cast<uint32_t>(first + n) << 16);
        if (with_slopes) {
          const GateSlopes<Real> results = machine.slopes<Real>(inputs, nullptr, kStep);
          for (int64_t n = 0; n < kStep; n += kLanes) {
            const Block both = {load<Reals>(results.value + n), load<Reals>(results.by_gate + n)};
            store_block(entries + 2 * (first + n), reorder<true, false>(both));
          }
        } else {
          machine.value<Real>(inputs, nullptr, inputs, kStep);
          for (int n = 0; n < kStep; n += kBlock) store_block(entries + first + n, rounded<T>(load_block(inputs + n)));
        }
      }
    }

    Buffer memory;
  };

  /// Alternates between runs of `Run` lanes of a and of b, each in its own place.
  template <int Run, size_t... Lane>
  TILEWRIGHT_INLINE static Reals blend(Reals a, Reals b, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, ((Lane & Run) != 0 ? kLanes + Lane : Lane)...);
  }

  /// The entries of the even and of the odd elements of so many pairs. Broadcasts and blends beat a gather instruction.
  template <class Entry, int Pairs>
  TILEWRIGHT_INLINE Block pick(const T* input) const {
    if constexpr (Pairs == 1) {
      const auto entry = [&](size_t index) __attribute__((always_inline)) {
        const char* at = reinterpret_cast<const char*>(entries_) + index * sizeof(Entry);
        using Raw = std::conditional_t<sizeof(Entry) == 4, uint32_t, uint64_t>;
        return in_register(reinterpret<Reals>(splat<Vector<Raw, kVectorBytes / sizeof(Raw)>>(load<Raw>(at))));
      };
      return {entry(input[0].bits), entry(input[1].bits)};
    } else {
      constexpr int kRun = Pairs / 2 * sizeof(Entry) / sizeof(Real);
      constexpr auto kAll = std::make_index_sequence<kLanes>{};
      const Block low = pick<Entry, Pairs / 2>(input);
      const Block high = pick<Entry, Pairs / 2>(input + Pairs);
      return {blend<kRun>(low.first, high.first, kAll), blend<kRun>(low.second, high.second, kAll)};
    }
  }

  const Real* entries_;
};

}  // namespace rows
