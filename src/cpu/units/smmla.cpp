#include "cpu/units/smmla.h"

#include "core/fork_safety.h"
#include "core/system.h"
#include "cpu/units/matrix_unit.h"

namespace tilewright::cpu {
namespace {

bool multiplies_rightly() {
  Vector<int8_t, 16> rows{}, columns{};
  Vector<int32_t, 4> expected = {1, 2, 3, 4};
  const auto before = expected;
  for (int n = 0; n < 16; ++n) {
    rows[n] = static_cast<int8_t>(n * 37 - 128);
    columns[n] = static_cast<int8_t>(127 - n * 59);
  }
  for (int n = 0; n < 32; ++n) expected[n / 8] += rows[n / 16 * 8 + n % 8] * columns[n % 16];
  const auto sums = smmla(Vector<uint32_t, 4>(rows), Vector<uint32_t, 4>(columns), before);
  return __builtin_memcmp(&sums, &expected, sizeof(sums)) == 0;
}

}  // namespace

bool smmla_works() {
  return initialize_once(
      [] { return system::has_arm_int8_matrices() && report_self_test("SMMLA", multiplies_rightly()); });
}

}  // namespace tilewright::cpu
