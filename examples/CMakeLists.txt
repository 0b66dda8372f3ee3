find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(CLI11 REQUIRED)

shardopt_add_program(quickstart SOURCES quickstart/quickstart.cpp LIBRARIES shardopt::eigen)

shardopt_add_program(train_gpt
  SOURCES
    gpt/corpus.cpp gpt/flags.cpp gpt/gradient_check.cpp gpt/layers.cpp gpt/main.cpp gpt/network.cpp
    gpt/parameters.cpp gpt/progress.cpp gpt/sample.cpp
  LIBRARIES shardopt::eigen CLI11::CLI11)
target_compile_definitions(train_gpt PRIVATE SHARDOPT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# The time goes in layers.cpp. The rest, with its 27 policy combinations, should compile fast.
target_compile_options(train_gpt PRIVATE -O1)
set_source_files_properties(gpt/layers.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(shardopt_with_cuda)
  shardopt_add_program(train_spirals SOURCES cuda/kernels.cu cuda/main.cpp cuda/flags.cpp
    LIBRARIES shardopt::cuda CLI11::CLI11)
  target_compile_options(train_spirals PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
endif()
