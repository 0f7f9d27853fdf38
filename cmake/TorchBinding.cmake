# The library that Python loads. It calls only PyTorch's stable C ABI, so building it needs no PyTorch: an empty
# library with the same soname stands in for libtorch_cpu, which is already loaded when Python opens this one.
include("${CMAKE_CURRENT_LIST_DIR}/StaticRuntime.cmake")
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/stub/empty.cpp" CONTENT "")
add_library(torch_cpu SHARED "${PROJECT_BINARY_DIR}/stub/empty.cpp")
set_target_properties(torch_cpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stub")

file(GLOB binding_sources CONFIGURE_DEPENDS src/torch/*.cpp)
add_library(tilewright_binding OBJECT ${binding_sources})
tilewright_configure(tilewright_binding)
tilewright_precompile_headers(tilewright_binding)
# Several copies of the library may share a process, so it exports nothing but its entry point.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/stub/exports.map" CONTENT "{ global: tilewright_register; local: *; };")

# Links the binding and the libraries that follow `target` into a module that Python can load.
function(tilewright_add_torch_module target)
  add_library(${target} MODULE)
  tilewright_configure(${target})
  target_link_libraries(${target} PRIVATE tilewright_binding ${ARGN} tilewright torch_cpu)
  target_link_options(${target} PRIVATE "LINKER:--no-as-needed"
                      "LINKER:--version-script=${PROJECT_BINARY_DIR}/stub/exports.map")
  if(NOT TILEWRIGHT_SANITIZE)
    tilewright_link_static_runtime(${target})
  endif()
endfunction()

tilewright_add_torch_module(tilewright_torch)

if(SKBUILD)
  install(TARGETS tilewright_torch LIBRARY DESTINATION tilewright)
  # A release carries a driver for each SYCL runtime, and each of those takes a build of its own.
  file(GLOB sycl_drivers "$ENV{TILEWRIGHT_SYCL_DRIVERS}/libtilewright_sycl.so.*")
  install(PROGRAMS ${sycl_drivers} DESTINATION tilewright)
elseif(PROJECT_IS_TOP_LEVEL AND NOT TILEWRIGHT_SANITIZE)
  # Renaming leaves the old file intact for any process that has it mapped.
  set(in_tree "${PROJECT_SOURCE_DIR}/python/tilewright/libtilewright_torch.so")
  add_custom_command(
    OUTPUT "${in_tree}"
    COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:tilewright_torch>" "${in_tree}.new.so"
    COMMAND "${CMAKE_COMMAND}" -E rename "${in_tree}.new.so" "${in_tree}"
    DEPENDS tilewright_torch)
  add_custom_target(python_package ALL DEPENDS "${in_tree}")
endif()
