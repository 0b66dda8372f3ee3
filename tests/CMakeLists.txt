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
target_link_libraries(test_support PUBLIC shardopt::shardopt doctest::doctest PRIVATE model_file)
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

add_library(checkpoint_support STATIC support/checkpoints.cpp)
target_link_libraries(checkpoint_support PUBLIC test_support shardopt::checkpoint)
shardopt_set_warnings(checkpoint_support)
shardopt_add_suite(checkpoint LIBRARIES checkpoint_support)
target_precompile_headers(checkpoint_tests PRIVATE support/checkpoints.hpp)
shardopt_add_suite(config LIBRARIES shardopt::config)
target_compile_options(config_tests PRIVATE -O0)
shardopt_add_suite(crash LIBRARIES checkpoint_support ${CMAKE_DL_LIBS})
add_library(counted_heap OBJECT support/counted_heap.cpp)
target_include_directories(counted_heap PRIVATE .)
target_compile_features(counted_heap PRIVATE cxx_std_20)
shardopt_set_warnings(counted_heap)
shardopt_add_suite(heap LIBRARIES checkpoint_support counted_heap)
shardopt_add_suite(vast LIBRARIES checkpoint_support)
target_sources(vast_tests PRIVATE vast/folded_heap.cpp)
shardopt_add_suite(scenarios LIBRARIES checkpoint_support counted_heap shardopt::config)
target_compile_options(scenarios_tests PRIVATE -O0)

shardopt_add_suite(docs LIBRARIES checkpoint_support shardopt::config)
target_compile_options(docs_tests PRIVATE -O0)
add_test(NAME docs.snippets COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/docs/snippets.sh)
foreach(component IN ITEMS mpi cuda)
  if(TARGET shardopt::${component})
    add_library(doc_${component}_blocks OBJECT docs/${component}_blocks.cpp)
    target_link_libraries(doc_${component}_blocks PRIVATE shardopt::${component})
    target_compile_options(doc_${component}_blocks PRIVATE -O0)
    shardopt_set_warnings(doc_${component}_blocks)
  endif()
endforeach()
if(TARGET doc_cuda_blocks AND TARGET shardopt::mpi)
  target_link_libraries(doc_cuda_blocks PRIVATE shardopt::mpi)
  target_compile_definitions(doc_cuda_blocks PRIVATE WITH_MPI)
endif()

if(TARGET shardopt::libtorch)
  shardopt_add_suite(libtorch LIBRARIES shardopt::libtorch shardopt::checkpoint)
  target_compile_options(libtorch_tests PRIVATE -O0)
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
# The linker mixes this one's inline functions with the library's.
shardopt_add_program(print_bits_reckless SOURCES flags/print_bits.cpp LIBRARIES shardopt::shardopt)
target_compile_options(print_bits_reckless PRIVATE -ffast-math -march=native -ffp-contract=fast)
target_link_options(print_bits_reckless PRIVATE -ffast-math)
add_test(NAME flags.same_bits COMMAND_EXPAND_LISTS
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/flags/same_bits.sh $<TARGET_FILE:print_bits>
    $<TARGET_FILE:print_bits_reckless> ${bare_compiler})

if(SHARDOPT_BUILD_EXAMPLES)
  foreach(check IN ITEMS learns gradients same_losses resumes pretrained configs bad_input)
    add_test(NAME examples.train_gpt.${check}
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_gpt.sh $<TARGET_FILE:train_gpt> ${check})
  endforeach()
  if(TARGET train_diffusion)
    add_test(NAME examples.train_diffusion
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_diffusion.sh $<TARGET_FILE:train_diffusion>)
  endif()
endif()

if(SHARDOPT_BUILD_TOOLS)
  shardopt_add_suite(command LIBRARIES checkpoint_support)
  add_dependencies(command_tests shardopt_command)
  target_sources(command_tests PRIVATE command/run.cpp)
  target_compile_options(command_tests PRIVATE -O0)
  target_compile_definitions(command_tests PRIVATE SHARDOPT_COMMAND="$<TARGET_FILE:shardopt_command>")
  add_subdirectory(fuzz)
endif()

if(TARGET shardopt::mpi)
  include(mpi.cmake)
endif()
if(shardopt_with_cuda)
  include(gpu.cmake)
endif()
