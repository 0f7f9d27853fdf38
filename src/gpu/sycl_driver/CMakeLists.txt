# Builds libtilewright_sycl.so.N for the libsycl.so.N under TILEWRIGHT_SYCL_ROOT. It is also a project of its own.
cmake_minimum_required(VERSION 4.4)
project(TilewrightSyclDriver LANGUAGES CXX)

file(STRINGS "${TILEWRIGHT_SYCL_ROOT}/include/sycl/version.hpp" major REGEX "define __LIBSYCL_MAJOR_VERSION")
string(REGEX MATCH "[0-9]+" major "${major}")

add_library(tilewright_sycl MODULE driver.cpp)
target_compile_features(tilewright_sycl PRIVATE cxx_std_23)
target_compile_options(tilewright_sycl PRIVATE -O1 -Wall -Wextra)
target_compile_definitions(tilewright_sycl PRIVATE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
target_include_directories(tilewright_sycl PRIVATE ../..)
target_include_directories(tilewright_sycl SYSTEM PRIVATE "${TILEWRIGHT_SYCL_ROOT}/include")
# It has no search path: the runtime is always loaded before it.
target_link_libraries(tilewright_sycl PRIVATE "${TILEWRIGHT_SYCL_ROOT}/lib/libsycl.so")
set_target_properties(tilewright_sycl PROPERTIES SUFFIX ".so.${major}" CXX_VISIBILITY_PRESET hidden)
include(../../../cmake/StaticRuntime.cmake)
tilewright_link_static_runtime(tilewright_sycl)
