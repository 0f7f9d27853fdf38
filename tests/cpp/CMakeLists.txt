find_package(GTest REQUIRED)
include(GoogleTest)

# Instruction sets emulated in software. They register themselves, so they are linked as objects.
add_library(tilewright_emulated_cpus INTERFACE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(emulated_kernels STATIC models/units/amx.cpp)
  tilewright_configure(emulated_kernels)
  tilewright_add_kernels(emulated_kernels models/avx512.cpp models/avx512_bf16.cpp)
  set_source_files_properties(models/avx512.cpp models/avx512_bf16.cpp PROPERTIES COMPILE_OPTIONS
                              $<$<NOT:$<CONFIG:Debug>>:-O1>)
  target_link_libraries(emulated_kernels PUBLIC tilewright)
  add_library(emulated_registration OBJECT models/registration.cpp)
  tilewright_configure(emulated_registration)
  target_link_libraries(tilewright_emulated_cpus INTERFACE $<TARGET_OBJECTS:emulated_registration> emulated_kernels)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp support/*.cpp)
add_executable(tilewright_tests ${test_sources})
tilewright_configure(tilewright_tests)
tilewright_precompile_headers(tilewright_tests <gmock/gmock.h> <random>)
# More optimization would cost more build time than it saves in running.
target_compile_options(tilewright_tests PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
target_include_directories(tilewright_tests PRIVATE .)
target_link_libraries(tilewright_tests PRIVATE tilewright_emulated_cpus tilewright GTest::gmock GTest::gtest_main)
gtest_discover_tests(tilewright_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

# The rest run compilers, and then what those built.
if(CMAKE_CROSSCOMPILING)
  return()
endif()

add_subdirectory("${PROJECT_SOURCE_DIR}/examples/cpp" "${PROJECT_BINARY_DIR}/examples")
add_test(NAME Package.ExampleRunsAgainstAnInstalledCopy
         COMMAND "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DBUILD=${PROJECT_BINARY_DIR}"
                 "-DGENERATOR=${CMAKE_GENERATOR}" "-DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
                 "-DCOMPILER=${CMAKE_CXX_COMPILER}" -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake")

add_subdirectory(gpu)
