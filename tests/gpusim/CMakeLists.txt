# Stand-ins with the real libraries' names, which a test selects through LD_LIBRARY_PATH.
function(add_stand_in target name version)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY ${gpusim_folder}
    BUILD_RPATH_USE_ORIGIN ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-semantic-interposition)
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(${target} PRIVATE fmt::fmt Threads::Threads)
  # g++ and clang give some of the compiled fmt's functions different names.
  target_compile_definitions(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:FMT_HEADER_ONLY=1>)
  shardopt_set_warnings(${target})
endfunction()

add_stand_in(gpusim cudart ${CUDAToolkit_VERSION_MAJOR}
  arithmetic.cpp data_movement.cpp fatbin.cpp interpreter.cpp memory.cpp parser.cpp
  runtime_devices.cpp runtime_launch.cpp runtime_memory.cpp runtime_streams.cpp scheduler.cpp)
target_link_options(gpusim PRIVATE LINKER:--default-symver)

add_stand_in(gpusim_driver cuda 1 driver.cpp)
target_link_libraries(gpusim_driver PRIVATE gpusim)

if(TARGET NCCL::NCCL)
  add_stand_in(gpusim_nccl nccl 2 nccl_calls.cpp nccl_comms.cpp nccl_meeting.cpp)
  target_include_directories(gpusim_nccl PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(gpusim_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(gpusim_nccl PRIVATE gpusim)
endif()

if(TARGET CUDA::cublas)
  add_stand_in(gpusim_cublas cublas ${CUDAToolkit_VERSION_MAJOR} cublas.cpp)
  target_link_options(gpusim_cublas PRIVATE LINKER:--default-symver)
  target_link_libraries(gpusim_cublas PRIVATE gpusim)
  shardopt_add_test_program(cublas_tests SOURCES cublas_rules.cpp LIBRARIES CUDA::cublas CUDA::cudart)
  add_dependencies(cublas_tests gpusim_cublas)
  add_simulated_test(cublas COMMAND cublas_tests)
  add_simulated_test(cublas.overrun COMMAND cublas_tests --no-skip --test-case=overrun)
  set_tests_properties(gpusim.cublas.overrun PROPERTIES PASS_REGULAR_EXPRESSION "gpusim: out of bounds")
endif()

# Each bug must be caught, with this message, and its mended form must pass.
shardopt_add_program(planted_bugs SOURCES planted_bugs.cu LIBRARIES CUDA::cudart)
add_dependencies(quick_tests planted_bugs)
function(expect_caught bug order message)
  add_simulated_test(caught.${bug} COMMAND planted_bugs ${bug} planted ENVIRONMENT GPUSIM_ORDER=${order})
  set_tests_properties(gpusim.caught.${bug} PROPERTIES PASS_REGULAR_EXPRESSION ${message})
  add_simulated_test(mended.${bug} COMMAND planted_bugs ${bug} mended ENVIRONMENT GPUSIM_ORDER=${order})
endfunction()

expect_caught(tail_overrun lazy "gpusim: out of bounds")
expect_caught(misaligned_load lazy "gpusim: misaligned")
expect_caught(missing_barrier lazy "gpusim: missing barrier")
expect_caught(missing_event_wait newest "wrong result")
expect_caught(early_pinned_reuse lazy "wrong result")
expect_caught(host_read lazy "the host cannot read")
expect_caught(unknown_instruction lazy "gpusim: PTX: unknown instruction")
