# Compiles each header alone. Linking the objects together exposes a missing `inline`.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/*.hpp)

if(NOT shardopt_with_cuda)
  list(FILTER headers EXCLUDE REGEX cuda)
elseif(NOT shardopt_with_nccl)
  list(FILTER headers EXCLUDE REGEX "nccl|communicator")
endif()

if(NOT TARGET shardopt::mpi)
  list(FILTER headers EXCLUDE REGEX mpi)
endif()

set(sources)
foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} name)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "#include <${header}>\n#include <${header}>\n")
  list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
endforeach()

add_library(each_header SHARED ${sources})
get_property(components GLOBAL PROPERTY SHARDOPT_COMPONENTS)
list(TRANSFORM components PREPEND shardopt::)
target_link_libraries(each_header PRIVATE ${components})
target_compile_options(each_header PRIVATE -O0)
set_target_properties(each_header PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
shardopt_set_warnings(each_header)
