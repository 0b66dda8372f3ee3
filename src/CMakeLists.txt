set(kernels move.cpp reduce.cpp update.cpp)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/kernels/cpu/)
shardopt_add_component(shardopt STATIC core.cpp ${kernels})
set_target_properties(shardopt_shardopt PROPERTIES OUTPUT_NAME shardopt)
target_compile_features(shardopt_shardopt PUBLIC cxx_std_20)
target_compile_definitions(shardopt_shardopt PUBLIC SHARDOPT_COMPILED)
target_include_directories(shardopt_shardopt
  PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${PROJECT_SOURCE_DIR}/kernels/cpu)
target_link_libraries(shardopt_shardopt PUBLIC fmt::fmt Threads::Threads PRIVATE hwy::hwy)

# With its own copy of fmt, the library links into a trainer that has another version.
target_compile_definitions(shardopt_shardopt PRIVATE FMT_HEADER_ONLY=1)

# These come after a parent project's flags, and undo those that would change the bits.
target_compile_options(shardopt_shardopt PRIVATE -fno-fast-math -ffp-contract=off)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O3)
# Highway picks the instruction set at run time, and its version 1.0 rejects some -march=native.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_compile_options(shardopt_shardopt PRIVATE -march=x86-64)
endif()
