// Everything that the library asks of the operating system beyond standard C++. linux.cpp provides it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace tilewright::system {

/// Null if it does not open, and `library_error` then says why. A library is never closed.
void* open_library(const std::filesystem::path& file);
std::string library_error();
/// Null if there is none.
void* find_symbol(void* library, const char* name);
std::filesystem::path path_of_library(void* library);
std::vector<std::filesystem::path> loaded_libraries();
/// The shared library or the program that holds this code.
std::filesystem::path own_library();

/// Only a hint. The range is whole huge pages.
void advise_huge_pages(void* data, size_t bytes);

int process_id();
/// The forking thread calls `prepare` before every fork, and then `in_parent` or `in_child`. Each may be null.
void register_fork_handlers(void (*prepare)(), void (*in_parent)(), void (*in_child)()) noexcept;

/// Asks for the whole process to be allowed AMX's tile registers, without which their first use is fatal.
bool request_tile_registers();
/// Whether this ARM CPU has BFDOT and BFMMLA.
bool has_arm_bfloat16();
/// Whether it has SMMLA.
bool has_arm_int8_matrices();

}  // namespace tilewright::system
