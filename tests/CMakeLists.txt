find_package(doctest REQUIRED)

add_library(test_support STATIC
  support/any_optimizer.cpp
  support/cpu_machine.cpp
  support/deferred_device.cpp
  support/files.cpp
  support/main.cpp
  support/make_optimizer.cpp
  support/reference.cpp
  support/script.cpp
  support/script_writers.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC shardopt::shardopt doctest::doctest)
target_compile_definitions(test_support
  PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS SHARDOPT_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
# Tests spend longer in the compiler than running. The reference's sums must not be contracted.
target_compile_options(test_support PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-O1 -ffp-contract=off>)
shardopt_set_warnings(test_support)

# One program from all test files of a folder, and one CTest test per file.
function(shardopt_add_suite folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LIBRARIES")
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  shardopt_add_program(${folder}_tests SOURCES ${sources} LIBRARIES test_support ${arg_LIBRARIES})
  foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    string(REGEX REPLACE "_test$" "" behaviour ${name})
    add_test(NAME ${folder}.${behaviour} COMMAND ${folder}_tests --source-file=*/${name}.cpp)
    set_tests_properties(${folder}.${behaviour} PROPERTIES
      LABELS ${folder} FAIL_REGULAR_EXPRESSION "assertions: +0 ")
  endforeach()
endfunction()

shardopt_add_suite(core LIBRARIES shardopt::eigen hwy::hwy)
target_precompile_headers(core_tests PRIVATE support/checks.hpp)
