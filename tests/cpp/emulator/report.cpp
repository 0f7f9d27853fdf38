#include "emulator/report.h"

#include <ranges>
#include <set>

#include "core/error.h"
#include "emulator/tools.h"

namespace tilewright::emulator {
namespace {

constexpr std::string_view kDigits = "0123456789";

size_t locate(const std::string& text, std::string_view label) {
  const size_t at = text.find(label);
  require<std::runtime_error>(at != std::string::npos, "the compiler's output lacks '", label, "':\n",
                              text.substr(0, 2000));
  return at;
}

int number_after(const std::string& text, std::string_view label) {
  return std::stoi(text.substr(locate(text, label) + label.size(), 20));
}

/// The sum over all functions.
int numbers_before(const std::string& text, std::string_view label) {
  int sum = 0;
  for (size_t at = locate(text, label); at != std::string::npos; at = text.find(label, at + 1)) {
    sum += std::stoi(text.substr(text.find_last_not_of(kDigits, at - 1) + 1, 20));
  }
  return sum;
}

/// The distinct words that start with one of `starts`, joined by commas.
std::string words_starting(const std::string& text, std::initializer_list<std::string_view> starts) {
  std::set<std::string> words;
  for (const std::string_view start : starts) {
    for (size_t at = text.find(start); at != std::string::npos; at = text.find(start, at + 1)) {
      words.insert(text.substr(at, text.find_first_of(" \t\n", at) - at));
    }
  }
  return join(words | std::ranges::to<std::vector>(), ",");
}

std::string line(int registers, int spill_bytes, int stack_bytes, bool serialised, const std::string& matrix) {
  return concat(" registers=", registers, " spill_bytes=", spill_bytes, " stack_bytes=", stack_bytes,
                " serialised=", serialised ? 1 : 0, " matrix=", matrix);
}

std::string nvidia_line(const std::string& log) {
  return line(numbers_before(log, " registers"), numbers_before(log, " bytes spill stores"),
              numbers_before(log, " bytes stack frame"), log.contains("are serialized"),
              words_starting(log, {"mma.sync.", "wgmma.mma_async."}));
}

std::string amd_line(const std::string& code) {
  const TemporaryDirectory directory;
  const std::string file = directory.write("code", code);
  const Outcome notes = run_program({"llvm-readelf-22", "--notes", file});
  const Outcome listing = run_program({"llvm-objdump-22", "--disassemble", file});
  require<std::runtime_error>(notes.succeeded && listing.succeeded,
                              "LLVM 22 is not installed, or failed: ", notes.output);
  return line(number_after(notes.output, ".vgpr_count:"), 4 * number_after(notes.output, ".vgpr_spill_count:"),
              number_after(notes.output, ".private_segment_fixed_size:"), false,
              words_starting(listing.output, {"v_mfma_", "v_wmma_"}));
}

/// SPIR-V has no registers yet, and names the functions that it imports.
std::string intel_line(const std::string& code) {
  std::string used;
  for (const char* type : {"bf16", "f16", "tf32"}) {
    if (code.find(concat("intel_sub_group_", type, "_", type, "_matrix_mad")) != std::string::npos)
      used += concat("dpas.", type, " ");
  }
  return " matrix=" + words_starting(used, {"dpas."});
}

std::string details_of(const gpu::Binary& binary, gpu::Dialect dialect) {
  if (dialect == gpu::Dialect::Intel) return intel_line(binary.code);
  return dialect == gpu::Dialect::Nvidia ? nvidia_line(binary.log) : amd_line(binary.code);
}

}  // namespace

std::string report_on(const gpu::Kernel& kernel, const gpu::Properties& device) {
  return concat("entry=", kernel.entry, " architecture=", device.architecture,
                details_of(kernel.binary, device.dialect), "\n");
}

}  // namespace tilewright::emulator
