# The module shardopt._native. pip builds it, by way of ../pyproject.toml.
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(shardopt_python NB_SUPPRESS_WARNINGS
  src/checkpoint.cpp src/group.cpp src/module.cpp src/optimizer.cpp src/options.cpp src/shards.cpp)
set_target_properties(shardopt_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH $ORIGIN UNITY_BUILD ON)
target_link_libraries(shardopt_python PRIVATE shardopt::checkpoint shardopt::config)
target_compile_definitions(shardopt_python PRIVATE FMT_HEADER_ONLY=1)
# PyTorch has its own fmt and CUDA runtime, and neither must meet ours.
target_link_options(shardopt_python PRIVATE LINKER:--as-needed,--exclude-libs,ALL)
shardopt_set_warnings(shardopt_python)

if(shardopt_with_cuda)
  # Its own copy of the runtime lets one wheel serve a PyTorch for any CUDA version, or for none.
  set(SHARDOPT_CUDART CUDA::cudart_static CACHE STRING "The GPU simulator needs CUDA::cudart")
  target_link_libraries(shardopt_python PRIVATE ${SHARDOPT_CUDART} shardopt::cuda)
  target_compile_definitions(shardopt_python PRIVATE WITH_CUDA)
  get_target_property(libraries shardopt_cuda INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM libraries REPLACE "^CUDA::cudart$" ${SHARDOPT_CUDART})
  set_target_properties(shardopt_cuda PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
endif()
if(shardopt_with_nccl)
  target_sources(shardopt_python PRIVATE src/nccl.cpp)
elseif(shardopt_with_cuda AND SHARDOPT_NCCL)
  message(FATAL_ERROR " several GPUs need nccl.h 2.24 or later: pip install nvidia-nccl-cu13")
endif()

set_target_properties(shardopt_command PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS shardopt_python shardopt_command DESTINATION shardopt COMPONENT python)
# The wheel brings these along, under the names that the module and the command ask for.
foreach(library IN ITEMS fmt::fmt hwy::hwy ${shardopt_yaml_target})
  get_target_property(kind ${library} TYPE)
  if(kind STREQUAL SHARED_LIBRARY)
    install(FILES $<TARGET_FILE:${library}> DESTINATION shardopt
      RENAME $<TARGET_SONAME_FILE_NAME:${library}> COMPONENT python)
  endif()
endforeach()
