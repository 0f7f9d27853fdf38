# Adds to `target` a function tilewright::gpu::<name>() that returns every file under `directory`.
function(tilewright_embed target name directory)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${directory}/*")
  set(arrays "")
  set(entries "")
  foreach(file IN LISTS files)
    cmake_path(RELATIVE_PATH file BASE_DIRECTORY "${directory}" OUTPUT_VARIABLE path)
    string(MAKE_C_IDENTIFIER "${path}" array)
    string(APPEND arrays "constexpr char ${array}[] = {\n#embed \"${file}\" suffix(,)\n0};\n")
    string(APPEND entries "{\"${path}\", {${array}, sizeof(${array}) - 1}},\n")
  endforeach()
  set(output "${CMAKE_CURRENT_BINARY_DIR}/embedded/${name}.cpp")
  file(CONFIGURE OUTPUT "${output}" @ONLY CONTENT [[
#include "gpu/runtime/embedded.h"
namespace tilewright::gpu {
@arrays@constexpr EmbeddedFile kFiles[] = {
@entries@};
std::span<const EmbeddedFile> @name@() { return kFiles; }
}
]])
  add_library(embedded_${name} OBJECT "${output}")
  tilewright_configure(embedded_${name})
  target_compile_options(embedded_${name} PRIVATE -Wno-narrowing $<$<CXX_COMPILER_ID:Clang>:-Wno-c23-extensions>)
  # Compiler caches that do not track #embed would return stale kernels.
  set_target_properties(embedded_${name} PROPERTIES CXX_COMPILER_LAUNCHER "")
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:embedded_${name}>)
endfunction()

# Drivers and compilers are opened at run time, so nothing here needs a vendor's toolkit.
file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS src/gpu/*.cpp)
list(FILTER gpu_sources EXCLUDE REGEX "/sycl_driver/[^/]*$")
target_sources(tilewright PRIVATE ${gpu_sources})
target_link_libraries(tilewright PUBLIC ${CMAKE_DL_LIBS})
tilewright_embed(tilewright kernel_files "${PROJECT_SOURCE_DIR}/src/gpu/kernels")

# The SYCL driver does need its runtime's headers. PyTorch's XPU build puts them in the Python environment.
set(TILEWRIGHT_SYCL_ROOT "$ENV{TILEWRIGHT_SYCL_ROOT}" CACHE PATH "Where a SYCL runtime has its include/ and lib/")
if(NOT TILEWRIGHT_SYCL_ROOT AND SKBUILD AND EXISTS "${Python_ROOT_DIR}/include/sycl/version.hpp")
  set(TILEWRIGHT_SYCL_ROOT "${Python_ROOT_DIR}")
endif()
if(TILEWRIGHT_SYCL_ROOT)
  add_subdirectory(src/gpu/sycl_driver)
  if(SKBUILD)
    install(TARGETS tilewright_sycl LIBRARY DESTINATION tilewright)
  else()
    install(TARGETS tilewright_sycl LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  endif()
endif()
