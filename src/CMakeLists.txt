set(kernels move.cpp product_dispatch.cpp reduce.cpp update.cpp)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/kernels/cpu/)
shardopt_add_component(shardopt STATIC ${kernels})
shardopt_compile_once(shardopt SHARDOPT_COMPILED core.cpp transport.cpp)
set_target_properties(shardopt_shardopt PROPERTIES OUTPUT_NAME shardopt)
target_compile_features(shardopt_shardopt PUBLIC cxx_std_20)
target_include_directories(shardopt_shardopt
  PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${PROJECT_SOURCE_DIR}/kernels/cpu ${shardopt_rules_folder})
target_link_libraries(shardopt_shardopt PUBLIC fmt::fmt Threads::Threads PRIVATE hwy::hwy)

# In the sanitizers' presets, ASan checks the kernels' pointers. With UBSan's checks too, they compile four times as slowly.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "$<IF:$<CONFIG:Sanitize>,-fno-sanitize=null$<COMMA>alignment$<COMMA>pointer-overflow$<COMMA>object-size,-O3>")
# Highway picks the instruction set at run time, and its version 1.0 rejects some -march=native.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_compile_options(shardopt_shardopt PRIVATE -march=x86-64)
endif()

# Muon's matrix products, for one instruction set.
function(shardopt_add_product target)
  add_library(shardopt_product_${target} OBJECT EXCLUDE_FROM_ALL ../kernels/cpu/product.cpp)
  set_target_properties(shardopt_product_${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(shardopt_product_${target} PRIVATE cxx_std_20)
  target_include_directories(shardopt_product_${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(shardopt_product_${target} PRIVATE Eigen3::Eigen fmt::fmt)
  target_compile_definitions(shardopt_product_${target} PRIVATE SHARDOPT_TARGET=${target} EIGEN_NO_DEBUG)
  target_compile_options(shardopt_product_${target} PRIVATE -O2 -fno-fast-math -fno-sanitize=all ${ARGN})
  target_sources(shardopt_shardopt PRIVATE $<TARGET_OBJECTS:shardopt_product_${target}>)
endfunction()

if(NOT TARGET Eigen3::Eigen)
  message(STATUS "shardopt: Eigen was not found, so Muon on the CPU will be very slow")
  return()
endif()
target_compile_definitions(shardopt_shardopt PRIVATE SHARDOPT_WITH_EIGEN)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  shardopt_add_product(baseline -march=x86-64)
  shardopt_add_product(avx2 -march=x86-64 -mavx2 -mfma)
  shardopt_add_product(avx512 -march=x86-64 -mavx512f -mavx512dq -mfma)
else()
  shardopt_add_product(baseline)
endif()
