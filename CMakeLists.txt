cmake_minimum_required(VERSION 3.22)

file(STRINGS include/shardopt/version.hpp shardopt_version REGEX "^#define SHARDOPT_VERSION_")
list(TRANSFORM shardopt_version REPLACE ".* " "")
list(JOIN shardopt_version . shardopt_version)
project(shardopt VERSION ${shardopt_version}
  DESCRIPTION "ZeRO-style sharded training for C++ trainers" LANGUAGES CXX)

option(SHARDOPT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_BUILD_TOOLS "Build the shardopt command" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDOPT_INSTALL "Generate install rules" ${PROJECT_IS_TOP_LEVEL})
set(SHARDOPT_CUDA AUTO CACHE STRING "Build shardopt::cuda: ON, OFF, or AUTO if nvcc is found")
set(SHARDOPT_NCCL AUTO CACHE STRING "Use NCCL in shardopt::cuda: ON, OFF, or AUTO if it is found")
set(SHARDOPT_MPI AUTO CACHE STRING "Build shardopt::mpi: ON, OFF, or AUTO if MPI is found")
set(SHARDOPT_LIBTORCH AUTO CACHE STRING "Build shardopt::libtorch: ON, OFF, or AUTO if it is found")
option(SHARDOPT_PYTHON "Build the Python package's module, as pip does" OFF)
option(SHARDOPT_WARNINGS_AS_ERRORS "Fail the build on a warning in shardopt's own targets" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(cmake/targets.cmake)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_CXX_EXTENSIONS OFF)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
endif()

if(SHARDOPT_PYTHON)
  include(python/requirements.cmake)
endif()
find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(hwy 1.0 REQUIRED)
find_package(Eigen3 QUIET NO_MODULE)

include(kernels/rules.cmake)
set(shardopt_rules_folder ${PROJECT_BINARY_DIR}/rules)
_shardopt_list_rules(${shardopt_rules_folder} ""
  shardopt::Adam shardopt/rule/adam.hpp
  shardopt::Adam8bit shardopt/rule/adam8bit.hpp
  shardopt::Sgd shardopt/rule/sgd.hpp
  shardopt::detail::PlainSgd shardopt/rule/sgd.hpp
  shardopt::Lion shardopt/rule/lion.hpp
  shardopt::Muon shardopt/rule/muon.hpp
  shardopt::Muon::Direction shardopt/rule/muon.hpp)
add_subdirectory(src)

include(cmake/cuda.cmake)
if(SHARDOPT_NCCL AND NOT SHARDOPT_NCCL STREQUAL AUTO AND NOT shardopt_with_cuda)
  message(FATAL_ERROR "SHARDOPT_NCCL needs CUDA, which is off or was not found")
endif()
if(shardopt_with_cuda)
  add_subdirectory(kernels/cuda)
endif()

include(cmake/mpi.cmake)
include(cmake/files.cmake)
include(cmake/libtorch.cmake)

if(TARGET Eigen3::Eigen)
  shardopt_add_component(eigen INTERFACE)
  target_link_libraries(shardopt_eigen INTERFACE shardopt::shardopt Eigen3::Eigen)
endif()

get_property(shardopt_components GLOBAL PROPERTY SHARDOPT_COMPONENTS)
if(shardopt_with_nccl)
  list(APPEND shardopt_components nccl)
endif()
file(GENERATE OUTPUT components.txt CONTENT "$<JOIN:${shardopt_components},\n>\n")  # For scripts.
list(JOIN shardopt_components ", " shardopt_components)
message(STATUS "shardopt ${PROJECT_VERSION} has: ${shardopt_components}")

if(SHARDOPT_BUILD_TOOLS OR SHARDOPT_PYTHON)
  add_subdirectory(tools/shardopt)
endif()
if(SHARDOPT_PYTHON)
  add_subdirectory(python)
endif()
if(SHARDOPT_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(SHARDOPT_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(SHARDOPT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SHARDOPT_INSTALL)
  include(cmake/install.cmake)
  if(PROJECT_IS_TOP_LEVEL)
    include(cmake/package.cmake)
  endif()
endif()
