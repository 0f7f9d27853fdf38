cmake_minimum_required(VERSION 4.4)
file(STRINGS python/tilewright/__init__.py version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(Tilewright VERSION ${version} LANGUAGES CXX)

option(TILEWRIGHT_BUILD_TORCH "Build the library that the Python package loads" ${PROJECT_IS_TOP_LEVEL})
option(TILEWRIGHT_BUILD_TESTS "Build the tests, their emulators and the examples" OFF)
set(TILEWRIGHT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(cmake/CompilerSettings.cmake)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(cpu/isa|cpu/units|gpu|torch)/[^.]*[.]cpp$")
add_library(tilewright STATIC ${sources})
add_library(Tilewright::tilewright ALIAS tilewright)
tilewright_configure(tilewright)
tilewright_precompile_headers(tilewright)
target_include_directories(tilewright PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tilewright PUBLIC Threads::Threads)
include(cmake/CpuKernels.cmake)
if(CMAKE_BUILD_TYPE STREQUAL Debug)
  # The kernels otherwise have optimisation levels of their own.
  set_source_files_properties(${instruction_sets} ${matrix_units} PROPERTIES COMPILE_OPTIONS "")
endif()
include(cmake/GpuRuntime.cmake)

if(TILEWRIGHT_BUILD_TORCH)
  include(cmake/TorchBinding.cmake)
endif()

if(NOT SKBUILD)
  include(CMakePackageConfigHelpers)
  set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Tilewright")
  write_basic_package_version_file(TilewrightConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS tilewright EXPORT TilewrightTargets)
  install(DIRECTORY include/tilewright TYPE INCLUDE)
  install(EXPORT TilewrightTargets NAMESPACE Tilewright:: DESTINATION "${package_dir}")
  install(FILES cmake/TilewrightConfig.cmake "${PROJECT_BINARY_DIR}/TilewrightConfigVersion.cmake"
          DESTINATION "${package_dir}")
endif()

if(TILEWRIGHT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
