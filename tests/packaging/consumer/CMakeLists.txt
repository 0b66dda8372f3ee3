cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(shardopt REQUIRED COMPONENTS eigen ${EXTRA_COMPONENT})
add_executable(quickstart ${QUICKSTART})
target_link_libraries(quickstart PRIVATE shardopt::eigen)
target_compile_options(quickstart PRIVATE -Wall -Wextra -Wpedantic -Werror)

# This project has no CUDA language: the back end must link with a host compiler alone.
if(EXTRA_COMPONENT STREQUAL cuda)
  add_executable(gpu_probe ../../gpu/probe.cpp)
  target_link_libraries(gpu_probe PRIVATE shardopt::cuda)
endif()
