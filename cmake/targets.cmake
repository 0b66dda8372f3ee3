# Warnings are private to each target, so that nothing reaches a consumer.
function(shardopt_set_warnings target)
  set(flags -Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wshadow)
  set(cuda_flags -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(SHARDOPT_WARNINGS_AS_ERRORS)
    list(APPEND flags -Werror)
    list(APPEND cuda_flags --Werror=all-warnings)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endfunction()

# Adds the library shardopt_<name>, known to consumers as shardopt::<name>. Each component has its
# own export file, so that a consumer needs only the dependencies of the components it uses.
function(shardopt_add_component name kind)
  set(target shardopt_${name})
  add_library(${target} ${kind} ${ARGN})
  add_library(shardopt::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  if(NOT kind STREQUAL INTERFACE)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    shardopt_set_warnings(${target})
    if(NOT PROJECT_IS_TOP_LEVEL AND NOT SHARDOPT_INSTALL)  # A parent builds only what it links.
      set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON)
    endif()
  endif()
  set_property(GLOBAL APPEND PROPERTY SHARDOPT_COMPONENTS ${name})
endfunction()

# shardopt_add_program(<name> SOURCES ... LIBRARIES ...)
function(shardopt_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  shardopt_set_warnings(${name})
endfunction()
