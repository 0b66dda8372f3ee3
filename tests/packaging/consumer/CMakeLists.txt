cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(shardopt REQUIRED COMPONENTS eigen ${EXTRA_COMPONENT})
add_executable(quickstart ${QUICKSTART})
target_link_libraries(quickstart PRIVATE shardopt::eigen)
target_compile_options(quickstart PRIVATE -Wall -Wextra -Wpedantic -Werror)
