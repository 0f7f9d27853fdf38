# Checks the compiler, and defines the settings that all targets share.
try_compile(is_compiler_supported SOURCES "${CMAKE_CURRENT_LIST_DIR}/check_compiler.cpp" NO_CACHE OUTPUT_VARIABLE diagnostics)
if(NOT is_compiler_supported)
  if(diagnostics MATCHES "Tilewright needs[^\n]*")
    set(diagnostics "${CMAKE_MATCH_0}")
  endif()
  message(FATAL_ERROR "${diagnostics}\n${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}.")
endif()

function(tilewright_configure target)
  target_compile_features(${target} PUBLIC cxx_std_23)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  # Kernels fuse multiply-adds explicitly, so that results do not depend on the optimizer.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi
                                           -Wno-missing-field-initializers $<$<BOOL:${TILEWRIGHT_BUILD_TESTS}>:-Werror>)
  if(TILEWRIGHT_SANITIZE)
    target_compile_options(${target} PRIVATE -fsanitize=${TILEWRIGHT_SANITIZE} -fno-sanitize-recover=all -g1)
    target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(${target} PUBLIC -fsanitize=${TILEWRIGHT_SANITIZE})
  endif()
endfunction()

# Parsing the standard headers otherwise takes most of a host file's compile time. Further headers may follow `target`.
# Headers that include <format>, such as <filesystem>, are left out: every file would instantiate its templates.
function(tilewright_precompile_headers target)
  target_precompile_headers(${target} PRIVATE <algorithm> <atomic> <cmath> <functional> <map> <memory> <mutex> <ranges>
                                              <string> <unordered_map> <vector> ${ARGN})
endfunction()
