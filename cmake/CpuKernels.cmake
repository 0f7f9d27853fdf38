# Builds each engine's kernels, src/cpu/<engine>/kernels/table.h, once per instruction set.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(instruction_sets float64 baseline avx2 avx512 avx512_bf16)
  set(matrix_units src/cpu/units/amx.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(instruction_sets float64 neon neon_bf16)
  set(matrix_units src/cpu/units/bfmmla.cpp src/cpu/units/smmla.cpp)
else()
  set(instruction_sets float64 baseline)
endif()
list(TRANSFORM instruction_sets REPLACE ".+" "src/cpu/isa/\\0.cpp")
# The kernels say where to unroll; more than that only costs build time and instruction cache.
# Scheduling before register allocation interleaves independent vectors, which cores cannot do across long chains.
set_source_files_properties(${instruction_sets} PROPERTIES COMPILE_OPTIONS
                            "-O2;$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

target_sources(tilewright PRIVATE src/cpu/units/self_test.cpp ${matrix_units})
# On ARM, early scheduling would start loads for which there are no registers.
set_source_files_properties(${matrix_units} PROPERTIES COMPILE_OPTIONS "-O2;$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>"
                            SKIP_PRECOMPILE_HEADERS ON)

# Adds to `target` the objects of each remaining argument, an instruction set's source, for each engine.
function(tilewright_add_kernels target)
  file(GLOB tables CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src/cpu" "${PROJECT_SOURCE_DIR}/src/cpu/*/kernels/table.h")
  list(TRANSFORM tables REPLACE "/.*" "" OUTPUT_VARIABLE engines)
  foreach(engine IN LISTS engines)
    add_library(${target}_${engine} OBJECT ${ARGN})
    tilewright_configure(${target}_${engine})
    target_include_directories(${target}_${engine} PRIVATE "${PROJECT_SOURCE_DIR}/src/cpu/${engine}")
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${engine}>)
  endforeach()
endfunction()

tilewright_add_kernels(tilewright ${instruction_sets})
