add_library(tilewright_emulator STATIC block.cpp emulator.cpp fiber.cpp instructions.cpp races.cpp report.cpp tools.cpp)
tilewright_configure(tilewright_emulator)
target_compile_options(tilewright_emulator PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O2>)
tilewright_embed(tilewright_emulator emulator_files "${CMAKE_CURRENT_SOURCE_DIR}/device")
target_include_directories(tilewright_emulator PUBLIC ..)
target_compile_definitions(tilewright_emulator PRIVATE "TILEWRIGHT_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\"")
target_link_libraries(tilewright_emulator PUBLIC tilewright)
# Sanitizers and shadow stacks do not follow a switch of fibers.
set_source_files_properties(block.cpp fiber.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-fcf-protection=none")

if(TILEWRIGHT_BUILD_TORCH)
  # The Python tests load this in place of the product's library.
  tilewright_add_torch_module(tilewright_torch_test tilewright_emulated_cpus tilewright_emulator)
  target_sources(tilewright_torch_test PRIVATE torch_operators.cpp)
  set_target_properties(tilewright_torch_test PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
endif()
