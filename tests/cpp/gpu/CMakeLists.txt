add_subdirectory(../emulator emulator)

add_library(mock_driver MODULE mock/hip.cpp)
tilewright_configure(mock_driver)
target_compile_options(mock_driver PRIVATE -O0)
target_include_directories(mock_driver PRIVATE ..)
file(GLOB wheel_headers "${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/nvidia/*/include")
find_path(TILEWRIGHT_CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME /usr/local/cuda ${wheel_headers} PATH_SUFFIXES include)
if(TILEWRIGHT_CUDA_HEADERS)
  target_sources(mock_driver PRIVATE mock/cuda.cpp)
  target_include_directories(mock_driver SYSTEM PRIVATE "${TILEWRIGHT_CUDA_HEADERS}")
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tilewright_gpu_tests ${test_sources})
tilewright_configure(tilewright_gpu_tests)
tilewright_embed(tilewright_gpu_tests test_files "${CMAKE_CURRENT_SOURCE_DIR}/kernels")
# The time goes to compilers and to the emulator, so optimising these would only slow the build.
target_compile_options(tilewright_gpu_tests PRIVATE -O0)
target_compile_definitions(tilewright_gpu_tests PRIVATE "TILEWRIGHT_TEST_CACHE=\"${PROJECT_BINARY_DIR}/cache\""
                                                        "TILEWRIGHT_MOCK_DIRECTORY=\"${CMAKE_CURRENT_BINARY_DIR}\"")
target_link_libraries(tilewright_gpu_tests PRIVATE tilewright_emulator GTest::gmock GTest::gtest_main)
add_dependencies(tilewright_gpu_tests mock_driver)
gtest_discover_tests(tilewright_gpu_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
