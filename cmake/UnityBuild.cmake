# Compiles the library's host sources one directory at a time, so that they instantiate their common templates once.
set_target_properties(tilewright PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set(unity_sources ${sources} ${gpu_sources})
# Each of these has an internal name that another file in its directory has too.
list(FILTER unity_sources EXCLUDE REGEX
     "/src/(ops/moe|cpu/attention/cache_places|gpu/matmul/(hopper|streaming)|gpu/runtime/(hip|sycl))[.]cpp$")
foreach(source IN LISTS unity_sources)
  cmake_path(GET source PARENT_PATH directory)
  cmake_path(RELATIVE_PATH directory BASE_DIRECTORY "${PROJECT_SOURCE_DIR}/src")
  string(MAKE_C_IDENTIFIER "${directory}" group)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
endforeach()
