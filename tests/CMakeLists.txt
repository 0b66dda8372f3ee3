find_package(doctest REQUIRED)

add_library(test_support STATIC
  support/checkpoints.cpp
  support/cpu_machine.cpp
  support/deferred_device.cpp
  support/elements.cpp
  support/files.cpp
  support/main.cpp
  support/model_parts.cpp
  support/reference.cpp
  support/reference_rules.cpp
  support/script.cpp
  support/script_writers.cpp
  support/test_optimizer.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC shardopt::checkpoint doctest::doctest)
target_compile_definitions(test_support
  PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS SHARDOPT_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
# The reference's sums must not be contracted.
target_compile_options(test_support PRIVATE -O1 PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
shardopt_set_warnings(test_support)
set_target_properties(test_support PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
set_source_files_properties(support/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(support/elements.cpp support/reference_rules.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

# `tools/run test` builds `quick_tests`, and leaves what has the label `slow` to `test --slow`.
add_custom_target(quick_tests)

# shardopt_add_test_program(<name> [SLOW] SOURCES ... LIBRARIES ...)
# Its files are compiled as one and unoptimised, since most spend longer in the compiler than running.
function(shardopt_add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg SLOW "" "SOURCES;LIBRARIES")
  shardopt_add_program(${name} SOURCES ${arg_SOURCES} LIBRARIES test_support ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  target_compile_options(${name} PRIVATE -O0)
  if(NOT arg_SLOW)
    add_dependencies(quick_tests ${name})
  endif()
endfunction()

function(shardopt_mark_slow)
  set_property(TEST ${ARGN} APPEND PROPERTY LABELS slow)
endfunction()

# One program from all test files of a folder, and one CTest test per file.
function(shardopt_add_suite folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  shardopt_add_test_program(${folder}_tests ${ARGN} SOURCES ${sources})
  foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    string(REGEX REPLACE "_test$" "" behaviour ${name})
    add_test(NAME ${folder}.${behaviour} COMMAND ${folder}_tests --source-file=*/${name}.cpp)
    set_tests_properties(${folder}.${behaviour} PROPERTIES
      LABELS ${folder} FAIL_REGULAR_EXPRESSION "assertions: +0 ")
    if(SLOW IN_LIST ARGN)
      shardopt_mark_slow(${folder}.${behaviour})
    endif()
  endforeach()
endfunction()

shardopt_add_suite(core LIBRARIES shardopt::eigen hwy::hwy)
shardopt_add_rule(core_tests test::Clipped support/own_rule.hpp)
set_source_files_properties(core/cpu_kernels_test.cpp PROPERTIES COMPILE_OPTIONS -O1)
shardopt_add_suite(checkpoint)
set_tests_properties(core.conformance checkpoint.soak PROPERTIES COST 100)  # The longest start first.
shardopt_add_suite(config LIBRARIES shardopt::config)
shardopt_add_suite(crash SLOW LIBRARIES ${CMAKE_DL_LIBS})
add_library(counted_heap OBJECT support/counted_heap.cpp)
target_include_directories(counted_heap PRIVATE .)
target_compile_features(counted_heap PRIVATE cxx_std_20)
shardopt_set_warnings(counted_heap)
shardopt_add_suite(heap LIBRARIES counted_heap)
shardopt_mark_slow(heap.long_run)
shardopt_add_suite(vast SLOW)
target_sources(vast_tests PRIVATE vast/folded_heap.cpp)
target_compile_options(vast_tests PRIVATE -O1)
shardopt_add_suite(scenarios LIBRARIES counted_heap shardopt::config)

shardopt_add_suite(docs LIBRARIES shardopt::config)
add_test(NAME headers.layers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/headers/layers.sh)
add_test(NAME docs.snippets COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/docs/snippets.sh)

if(TARGET shardopt::libtorch)
  shardopt_add_suite(libtorch SLOW LIBRARIES shardopt::libtorch)
endif()

# The compiler as someone with no build system calls it.
get_target_property(fmt_includes fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
list(TRANSFORM fmt_includes PREPEND -I)
set(bare_compiler ${CMAKE_CXX_COMPILER} -std=c++20 -I${PROJECT_SOURCE_DIR}/include ${fmt_includes})

add_subdirectory(compile_fail)
add_subdirectory(headers)
add_subdirectory(packaging)

shardopt_add_program(print_bits SOURCES flags/print_bits.cpp LIBRARIES shardopt::shardopt)
target_compile_options(print_bits PRIVATE -O0)
set_target_properties(print_bits PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # The linter has the next.
# The linker mixes this one's inline functions with the library's.
shardopt_add_program(print_bits_reckless SOURCES flags/print_bits.cpp LIBRARIES shardopt::shardopt)
target_compile_options(print_bits_reckless PRIVATE -ffast-math -march=native -ffp-contract=fast)
target_link_options(print_bits_reckless PRIVATE -ffast-math)
add_test(NAME flags.same_bits COMMAND_EXPAND_LISTS
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/flags/same_bits.sh $<TARGET_FILE:print_bits>
    $<TARGET_FILE:print_bits_reckless> ${bare_compiler})
shardopt_mark_slow(flags.same_bits)

if(SHARDOPT_BUILD_EXAMPLES)
  add_dependencies(quick_tests quickstart tensor_parallel train_gpt)
  add_test(NAME examples.tensor_parallel COMMAND tensor_parallel)
  foreach(check IN ITEMS demo learns gradients same_losses resumes pretrained configs rules bad_input)
    add_test(NAME examples.train_gpt.${check}
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_gpt.sh $<TARGET_FILE:train_gpt> ${check})
  endforeach()
  shardopt_mark_slow(examples.train_gpt.demo)
  set_tests_properties(examples.train_gpt.demo PROPERTIES PROCESSORS 2 SKIP_RETURN_CODE 77)
  if(TARGET train_diffusion)
    add_test(NAME examples.train_diffusion
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_diffusion.sh $<TARGET_FILE:train_diffusion>)
    shardopt_mark_slow(examples.train_diffusion)
  endif()
endif()

if(SHARDOPT_BUILD_TOOLS)
  shardopt_add_suite(command)
  add_dependencies(command_tests shardopt_command)
  target_sources(command_tests PRIVATE command/run.cpp)
  target_compile_definitions(command_tests PRIVATE SHARDOPT_COMMAND="$<TARGET_FILE:shardopt_command>")
  add_subdirectory(fuzz)
endif()

# What the sanitizers' presets build.
add_custom_target(asan_tests)
add_dependencies(asan_tests core_tests checkpoint_tests heap_tests)
add_custom_target(tsan_tests)
add_dependencies(tsan_tests core_tests checkpoint_tests)

if(TARGET shardopt::mpi)
  include(mpi.cmake)
endif()
if(shardopt_with_cuda)
  include(gpu.cmake)
endif()
