cmake_minimum_required(VERSION 4.4)
project(TilewrightExample LANGUAGES CXX)

# The target exists already when Tilewright's own build adds this folder.
if(NOT TARGET Tilewright::tilewright)
  find_package(Tilewright 0.1 REQUIRED)
endif()

add_executable(document_mask document_mask.cpp)
target_link_libraries(document_mask PRIVATE Tilewright::tilewright)
