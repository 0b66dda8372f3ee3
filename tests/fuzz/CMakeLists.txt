# Other builds only compile it, so that it stays in step with the readers.
if(CMAKE_CXX_FLAGS MATCHES sanitize=address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  shardopt_add_program(fuzz_readers SOURCES readers.cpp)
  # The readers of checkpoints are inline, and the linker takes those of readers.cpp.
  foreach(target IN ITEMS fuzz_readers model_file shardopt_config)
    target_compile_options(${target} PRIVATE -O0 -fsanitize=fuzzer-no-link)
  endforeach()
  target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzz_readers OBJECT readers.cpp)
  target_compile_options(fuzz_readers PRIVATE -O0)
  shardopt_set_warnings(fuzz_readers)
endif()
target_link_libraries(fuzz_readers PRIVATE model_file shardopt::checkpoint shardopt::config)
