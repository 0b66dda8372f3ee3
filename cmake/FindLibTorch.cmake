# Defines LibTorch::LibTorch. It is the target `torch`, if the project has called find_package(Torch).
# Otherwise LibTorch_ROOT helps to find one. We do not call Torch's own package file, because it sets
# global flags, and conda's needs more packages than linking does.
include(FindPackageHandleStandardArgs)

if(TARGET torch)
  set(LibTorch_TARGET torch)
  find_package_handle_standard_args(LibTorch REQUIRED_VARS LibTorch_TARGET VERSION_VAR Torch_VERSION)
else()
  find_path(LibTorch_INCLUDE_DIR torch/headeronly/version.h)
  foreach(_libtorch_name IN ITEMS torch torch_cpu c10)
    find_library(LibTorch_${_libtorch_name}_LIBRARY ${_libtorch_name})
  endforeach()
  if(LibTorch_INCLUDE_DIR)
    file(STRINGS ${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h LibTorch_VERSION
      REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    list(TRANSFORM LibTorch_VERSION REPLACE ".* " "")
    list(JOIN LibTorch_VERSION . LibTorch_VERSION)
  endif()
  find_package_handle_standard_args(LibTorch VERSION_VAR LibTorch_VERSION
    REQUIRED_VARS LibTorch_torch_LIBRARY LibTorch_torch_cpu_LIBRARY LibTorch_c10_LIBRARY LibTorch_INCLUDE_DIR)
endif()

if(NOT LibTorch_FOUND OR TARGET LibTorch::LibTorch)
  return()
endif()
add_library(LibTorch::LibTorch INTERFACE IMPORTED)
# conda's LibTorch needs the newer C++ library that comes with it.
get_filename_component(_libtorch_folder "${LibTorch_torch_LIBRARY}" DIRECTORY)
set(_libtorch_cxx -lstdc++)
if(EXISTS ${_libtorch_folder}/libstdc++.so)
  set(_libtorch_cxx ${_libtorch_folder}/libstdc++.so)
endif()
# The C++ library must come first. PyTorch's own build of 2.11 exports a copy of
# std::filesystem::remove_all that crashes, and a save calls that.
target_link_options(LibTorch::LibTorch INTERFACE LINKER:--push-state,--no-as-needed,${_libtorch_cxx},--pop-state)
if(TARGET torch)
  target_link_libraries(LibTorch::LibTorch INTERFACE torch)
  return()
endif()

target_include_directories(LibTorch::LibTorch
  INTERFACE ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
# No symbol is taken from the first, but it loads the CUDA operators.
target_link_libraries(LibTorch::LibTorch INTERFACE
  "-Wl,--push-state,--no-as-needed,${LibTorch_torch_LIBRARY},--pop-state"
  ${LibTorch_torch_cpu_LIBRARY} ${LibTorch_c10_LIBRARY})
