# Links libstdc++ statically into a module, so that it loads in a process that has any older libstdc++.
#
# The module still shares the process's exception state, or std::uncaught_exceptions() would drift whenever an exception
# leaves it. A stub with libstdc++'s soname defines the two accessors of that state, so the linker imports them and
# takes all else from the archive. libgcc stays shared: with a second unwinder, the first exception aborts.
include_guard(GLOBAL)
set(stub_directory "${CMAKE_CURRENT_BINARY_DIR}/runtime_stub")
file(CONFIGURE OUTPUT "${stub_directory}/stub.cpp" CONTENT
     [[extern "C" { void* __cxa_get_globals() { return nullptr; } void* __cxa_get_globals_fast() { return nullptr; } }]])
file(CONFIGURE OUTPUT "${stub_directory}/stub.map" CONTENT "CXXABI_1.3 { global: __cxa_get_globals*; local: *; };")
add_library(tilewright_runtime_stub SHARED "${stub_directory}/stub.cpp")
set_target_properties(tilewright_runtime_stub PROPERTIES NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY "${stub_directory}")
target_link_options(tilewright_runtime_stub PRIVATE -nostdlib "LINKER:-soname,libstdc++.so.6"
                    "LINKER:--version-script=${stub_directory}/stub.map")

function(tilewright_link_static_runtime target)
  add_dependencies(${target} tilewright_runtime_stub)
  # The archive's debug information would be most of a release's size.
  target_link_options(${target} PRIVATE -nostdlib++ "LINKER:--exclude-libs,ALL" "$<$<CONFIG:Release>:LINKER:--strip-debug>")
  # CMake puts a target's transitive libraries after its direct ones, and the archive must follow them all.
  target_link_libraries(${target} PRIVATE tilewright_static_runtime)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()

add_library(tilewright_static_runtime INTERFACE)
target_link_libraries(tilewright_static_runtime INTERFACE "$<TARGET_FILE:tilewright_runtime_stub>" -l:libstdc++.a -lm -lgcc)
