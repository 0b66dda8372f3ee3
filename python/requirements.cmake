# What the Python package's build needs. It names all that is missing in one line, since pip buries
# a failed build's output.
set(missing)
foreach(entry IN ITEMS fmt:libfmt-dev hwy:libhwy-dev Eigen3:libeigen3-dev nlohmann_json:nlohmann-json3-dev
    xxHashHeader:libxxhash-dev yaml-cpp:libyaml-cpp-dev CLI11:libcli11-dev)
  string(REPLACE : ";" entry ${entry})
  list(POP_FRONT entry package)
  find_package(${package} QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${entry})
  endif()
endforeach()
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  list(APPEND missing python3-dev)
endif()
if(missing)
  list(JOIN missing " " missing)
  # The leading space keeps CMake from wrapping it.
  message(FATAL_ERROR " shardopt needs these packages, by their Debian names: apt install ${missing}")
endif()

# The package links no NCCL, but calls the one that PyTorch has loaded: see src/nccl.cpp.
find_package(CUDAToolkit 12 QUIET)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia.nccl as n; print(*n.__path__, sep=';', end='')"
  OUTPUT_VARIABLE nccl_wheel ERROR_QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_wheel} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
set(NCCL_LIBRARY PyTorch's)
add_library(NCCL::NCCL INTERFACE IMPORTED)
if(NCCL_INCLUDE_DIR)
  target_include_directories(NCCL::NCCL INTERFACE ${NCCL_INCLUDE_DIR})
endif()
