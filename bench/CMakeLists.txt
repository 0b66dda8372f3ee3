find_package(benchmark REQUIRED)

foreach(name IN ITEMS update reduce_scatter collectives)
  shardopt_add_program(bench_${name} SOURCES ${name}.cpp LIBRARIES bench_probes)
endforeach()

add_library(bench_probes STATIC main.cpp probes.cpp)
target_include_directories(bench_probes PRIVATE . ${PROJECT_SOURCE_DIR}/kernels/cpu)
target_link_libraries(bench_probes PUBLIC shardopt::shardopt benchmark::benchmark PRIVATE hwy::hwy)
shardopt_set_warnings(bench_probes)

if(shardopt_with_cuda)
  shardopt_add_program(bench_cuda SOURCES cuda.cpp LIBRARIES bench_probes shardopt::cuda)
  target_link_options(bench_cuda PRIVATE LINKER:--as-needed)
endif()
if(shardopt_with_nccl)
  shardopt_add_program(bench_nccl SOURCES nccl.cpp LIBRARIES bench_probes shardopt::cuda)
endif()
