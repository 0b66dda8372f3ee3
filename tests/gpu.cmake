# The same programs run on the simulator (label gpusim) and, if there is one, on a GPU (label gpu).
set(gpusim_folder ${PROJECT_BINARY_DIR}/gpusim)

# add_simulated_test(<name> COMMAND ... [ENVIRONMENT ...])
function(add_simulated_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME gpusim.${name} COMMAND ${arg_COMMAND})
  set_tests_properties(gpusim.${name} PROPERTIES LABELS gpusim TIMEOUT 1500
    FAIL_REGULAR_EXPRESSION "assertions: +0 "
    ENVIRONMENT "LD_LIBRARY_PATH=${gpusim_folder};${arg_ENVIRONMENT}")
endfunction()

# add_gpu_test(<name> <program> <argument>...), which is skipped where there is no GPU.
function(add_gpu_test name program)
  add_test(NAME gpu.${name}
    COMMAND sh -c "\"$0\" && exec \"$@\"" $<TARGET_FILE:gpu_probe> $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(gpu.${name} PROPERTIES LABELS gpu SKIP_RETURN_CODE 77
    FAIL_REGULAR_EXPRESSION "assertions: +0 ")
endfunction()

add_subdirectory(gpusim)

add_library(from_nvcc OBJECT gpu/from_nvcc.cu)
target_link_libraries(from_nvcc PRIVATE shardopt::cuda)
target_compile_options(from_nvcc PRIVATE -Xcompiler=-O0)
set_target_properties(from_nvcc PROPERTIES CUDA_ARCHITECTURES 90-virtual)
shardopt_set_warnings(from_nvcc)

shardopt_add_program(gpu_probe SOURCES gpu/probe.cpp LIBRARIES shardopt::cuda)
target_compile_options(gpu_probe PRIVATE -O0)
add_dependencies(quick_tests gpu_probe)
add_library(gpu_support STATIC support/cuda_device.cpp)
target_link_libraries(gpu_support PUBLIC test_support shardopt::cuda ${CMAKE_DL_LIBS})
target_compile_options(gpu_support PRIVATE -O1)
shardopt_set_warnings(gpu_support)
add_dependencies(gpu_support gpusim gpusim_driver)
foreach(stand_in IN ITEMS gpusim_nccl gpusim_cublas)
  if(TARGET ${stand_in})
    add_dependencies(gpu_support ${stand_in})
  endif()
endforeach()

# The gpu suite must start on a machine with no NCCL, so the tests that need it are apart.
set(suites gpu)
if(shardopt_with_nccl)
  list(APPEND suites nccl)
endif()
foreach(suite IN LISTS suites)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*_test.cpp)
  shardopt_add_test_program(${suite}_tests SOURCES ${sources} LIBRARIES gpu_support)
  foreach(order IN ITEMS lazy newest)
    foreach(arch IN ITEMS 75 90)
      add_simulated_test(${suite}.${order}.sm_${arch} COMMAND ${suite}_tests
        ENVIRONMENT GPUSIM_ORDER=${order} GPUSIM_ARCH=${arch})
    endforeach()
  endforeach()
  shardopt_mark_slow(gpusim.${suite}.lazy.sm_75 gpusim.${suite}.newest.sm_90)
  add_gpu_test(${suite} ${suite}_tests)
endforeach()
shardopt_add_rule(gpu_tests test::Clipped support/own_rule.hpp CUDA)
foreach(program IN ITEMS gpu_probe gpu_tests)
  target_link_options(${program} PRIVATE LINKER:--as-needed)
endforeach()

target_link_libraries(scenarios_tests PRIVATE gpu_support)
target_compile_definitions(scenarios_tests PRIVATE WITH_CUDA)
add_simulated_test(scenarios COMMAND scenarios_tests --no-skip "--test-case=*on GPUs*"
  ENVIRONMENT GPUSIM_ORDER=newest GPUSIM_ARCH=75)
add_gpu_test(scenarios scenarios_tests --no-skip "--test-case=*on GPUs*")

if(TARGET shardopt::libtorch)
  shardopt_add_program(libtorch_cuda_tests SOURCES libtorch/cuda_device.cpp
    LIBRARIES test_support shardopt::libtorch shardopt::cuda)
  target_compile_options(libtorch_cuda_tests PRIVATE -O0)
  add_simulated_test(libtorch COMMAND libtorch_cuda_tests)
  shardopt_mark_slow(gpusim.libtorch)
endif()

shardopt_add_test_program(step_cost_tests SOURCES gpusim/step_cost.cpp LIBRARIES gpu_support)
add_simulated_test(step_cost COMMAND step_cost_tests)

shardopt_add_test_program(gpu_docs_tests SOURCES docs/cuda_blocks.cpp LIBRARIES gpu_support)
add_simulated_test(docs COMMAND gpu_docs_tests)

# Machines that the default one does not stand for. Tests that need one skip themselves elsewhere.
foreach(suite IN LISTS suites)
  foreach(access IN ITEMS no lies)
    add_simulated_test(${suite}.peer_access.${access} COMMAND ${suite}_tests
      "--test-case=*cannot read each other*" ENVIRONMENT GPUSIM_PEER_ACCESS=${access})
  endforeach()
endforeach()
add_simulated_test(contexts COMMAND gpu_tests --no-skip "--test-case=*makes no context*")
if(shardopt_with_nccl)
  foreach(setting IN ITEMS PEER_ACCESS=lies-to-nccl NCCL_VERSION=22304)
    add_simulated_test(nccl.refused.${setting} COMMAND nccl_tests --no-skip "--test-case=*is refused"
      ENVIRONMENT GPUSIM_${setting})
  endforeach()
  add_simulated_test(nccl.traffic COMMAND nccl_tests --source-file=*/traffic_test.cpp
    ENVIRONMENT GPUSIM_MODE=count)
  if(CMAKE_CXX_FLAGS MATCHES sanitize=thread)
    add_dependencies(tsan_tests nccl_tests)
    add_simulated_test(nccl.watchdog COMMAND nccl_tests --source-file=*/no_hang_test.cpp)
  endif()
  add_simulated_test(nccl.two_levels COMMAND nccl_tests "--test-case=*past 8 GPUs*,*after the constructor*"
    ENVIRONMENT GPUSIM_DEVICES=19 GPUSIM_ORDER=newest)
endif()
add_simulated_test(no_gpu COMMAND gpu_probe ENVIRONMENT GPUSIM_DEVICES=0)
add_simulated_test(no_driver COMMAND gpu_probe ENVIRONMENT GPUSIM_DRIVER=absent)
set_tests_properties(gpusim.no_gpu PROPERTIES PASS_REGULAR_EXPRESSION "there is no GPU")
set_tests_properties(gpusim.no_driver PROPERTIES PASS_REGULAR_EXPRESSION "there is no NVIDIA driver")

if(SHARDOPT_BUILD_EXAMPLES)
  add_simulated_test(train_spirals COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_spirals.sh
    $<TARGET_FILE:train_spirals> ${shardopt_with_nccl} ENVIRONMENT GPUSIM_ORDER=newest)
  shardopt_mark_slow(gpusim.train_spirals)
  if(shardopt_with_nccl AND TARGET shardopt::mpi)
    add_simulated_test(train_spirals.mpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_spirals_mpi.sh
      $<TARGET_FILE:train_spirals> ${mpiexec} ENVIRONMENT ${mpi_environment})
    shardopt_mark_slow(gpusim.train_spirals.mpi)
  endif()
endif()
if(TARGET gpt_cuda)
  set(check_gpt ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_gpt_cuda.sh $<TARGET_FILE:train_gpt>)
  add_simulated_test(train_gpt.agrees COMMAND ${check_gpt} agrees)
  add_simulated_test(train_gpt.agrees.sm_75 COMMAND ${check_gpt} agrees ENVIRONMENT GPUSIM_ARCH=75 GPUSIM_ORDER=newest)
  add_simulated_test(train_gpt.same_losses COMMAND ${check_gpt} same_losses ENVIRONMENT GPUSIM_ORDER=newest)
  add_simulated_test(train_gpt.files COMMAND ${check_gpt} files)
  add_simulated_test(train_gpt.no_driver COMMAND train_gpt --device cuda ENVIRONMENT GPUSIM_DRIVER=absent)
  set_tests_properties(gpusim.train_gpt.no_driver PROPERTIES PASS_REGULAR_EXPRESSION "there is no NVIDIA driver")
  if(shardopt_with_nccl)
    add_simulated_test(train_gpt.nccl COMMAND ${check_gpt} nccl)
  endif()
  if(shardopt_with_nccl AND TARGET shardopt::mpi)
    add_simulated_test(train_gpt.mpi COMMAND ${check_gpt} mpi ${mpiexec} ENVIRONMENT ${mpi_environment})
  endif()
endif()
if(SHARDOPT_BUILD_BENCHMARKS AND CMAKE_GENERATOR STREQUAL Ninja)
  # What tools/gpu_bundle.sh takes. Profilers and compute-sanitizer name a kernel's lines by -lineinfo.
  target_compile_options(shardopt_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
  if(shardopt_with_nccl)
    shardopt_add_test_program(nccl_pair SLOW SOURCES gpu/nccl_pair.cpp LIBRARIES gpu_support)
  endif()
  add_custom_target(gpu_programs)
  foreach(part IN ITEMS gpu_probe gpu_tests scenarios_tests bench_cuda nccl_tests nccl_pair bench_nccl
      train_gpt gpusim_cublas)
    if(TARGET ${part})
      add_dependencies(gpu_programs ${part})
    endif()
  endforeach()
  # This also runs each benchmark once, small, and for its answer only.
  add_test(NAME gpusim.bundle COMMAND sh -c "$0 $1 $2 && $2/run --simulator tests kernels gpt nccl scenarios"
    ${PROJECT_SOURCE_DIR}/tools/gpu_bundle.sh ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_BINARY_DIR}/bundle)
  set_tests_properties(gpusim.bundle PROPERTIES LABELS "gpusim;slow")
endif()
