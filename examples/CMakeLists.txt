find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(CLI11 REQUIRED)

shardopt_add_program(quickstart SOURCES quickstart/quickstart.cpp LIBRARIES shardopt::eigen)

shardopt_add_program(tensor_parallel SOURCES tensor_parallel/tensor_parallel.cpp LIBRARIES shardopt::eigen)
target_compile_options(tensor_parallel PRIVATE -O0)

add_library(example_launch STATIC launch/launch.cpp)
target_include_directories(example_launch PUBLIC .)
target_link_libraries(example_launch PUBLIC shardopt::shardopt)
target_compile_options(example_launch PRIVATE -O2)
shardopt_set_warnings(example_launch)
if(TARGET shardopt::mpi)
  target_link_libraries(example_launch PRIVATE shardopt::mpi)
  target_compile_definitions(example_launch PRIVATE WITH_MPI)
endif()

add_library(example_recipe STATIC launch/recipe.cpp)
target_link_libraries(example_recipe PUBLIC example_launch PRIVATE shardopt::config)
target_compile_options(example_recipe PRIVATE -O0)
shardopt_set_warnings(example_recipe)

shardopt_add_program(train_gpt
  SOURCES
    gpt/corpus.cpp gpt/flags.cpp gpt/gradient_check.cpp gpt/interrupt.cpp gpt/job.cpp gpt/layers.cpp
    gpt/main.cpp gpt/parameters.cpp gpt/progress.cpp gpt/sample.cpp
  LIBRARIES example_recipe shardopt::checkpoint shardopt::eigen CLI11::CLI11)
target_compile_definitions(train_gpt PRIVATE SHARDOPT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The time goes in layers.cpp. The rest should compile fast.
target_compile_options(train_gpt PRIVATE -O1)
set_target_properties(train_gpt PROPERTIES UNITY_BUILD ON)
set_source_files_properties(gpt/flags.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(gpt/layers.cpp PROPERTIES COMPILE_OPTIONS -O3)
# Eigen picks its vectors when it is compiled. All of the program's files get the same ones, as they
# share its inline functions and its alignment. -DTRAIN_GPT_AVX2=OFF builds for an older machine.
if(NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs(
    [[int main() { return !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")); }]]
    TRAIN_GPT_AVX2)
endif()
if(TRAIN_GPT_AVX2)
  target_compile_options(train_gpt PRIVATE -mavx2 -mfma)
endif()

if(TARGET shardopt::libtorch)
  find_package(PNG REQUIRED)
  shardopt_add_program(train_diffusion
    SOURCES diffusion/flags.cpp diffusion/main.cpp diffusion/picture.cpp diffusion/shapes.cpp
    LIBRARIES example_recipe shardopt::checkpoint shardopt::libtorch CLI11::CLI11)
  # PNG::PNG also names zlib, and CMake then warns that conda's LibTorch comes with another.
  target_link_libraries(train_diffusion PRIVATE ${PNG_LIBRARY})
  target_include_directories(train_diffusion SYSTEM PRIVATE ${PNG_INCLUDE_DIRS})
  # The time goes in LibTorch's kernels.
  set_source_files_properties(diffusion/flags.cpp diffusion/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()

if(TARGET CUDA::cublas AND shardopt_with_cuda)
  # Apart from train_gpt's other files, whose options nvcc does not take.
  add_library(gpt_cuda OBJECT gpt/cuda/gemm.cpp gpt/cuda/layers.cu gpt/cuda/run_rank.cpp gpt/cuda/workspace.cpp)
  target_link_libraries(gpt_cuda PUBLIC example_recipe shardopt::checkpoint shardopt::cuda CUDA::cublas)
  # The kernels wait for memory, so unfused products cost nothing, and the simulator demands them.
  target_compile_options(gpt_cuda PRIVATE
    "$<IF:$<COMPILE_LANGUAGE:CUDA>,--extended-lambda;--fmad=false;-lineinfo;-Xcompiler=-O1,-O1>")
  shardopt_set_warnings(gpt_cuda)
  target_link_libraries(train_gpt PRIVATE gpt_cuda)
  target_compile_definitions(train_gpt PRIVATE WITH_CUDA)
endif()

if(shardopt_with_cuda)
  shardopt_add_program(train_spirals SOURCES cuda/kernels.cu cuda/main.cpp cuda/flags.cpp
    LIBRARIES example_launch shardopt::cuda CLI11::CLI11)
  target_compile_options(train_spirals PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
endif()
