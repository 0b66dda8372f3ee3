# Real jobs on this machine (label mpi). OpenMPI must be told that root and more ranks than cores
# are meant, and to stay on loopback.
set(mpiexec ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG})
set(mpi_environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  OMPI_MCA_oob_tcp_if_include=lo UCX_TLS=self,sm
  ASAN_OPTIONS=detect_leaks=0)  # MPI itself leaks, and a failed group must.

function(add_mpi_test name)
  add_test(NAME mpi.${name} COMMAND ${ARGN})
  set_tests_properties(mpi.${name} PROPERTIES LABELS mpi TIMEOUT 900 PROCESSORS 2
    FAIL_REGULAR_EXPRESSION "assertions: +0 " ENVIRONMENT "${mpi_environment}")
endfunction()

file(GLOB sources CONFIGURE_DEPENDS mpi/*_test.cpp)
shardopt_add_test_program(mpi_tests SOURCES ${sources} mpi/world.cpp LIBRARIES counted_heap shardopt::mpi)

add_dependencies(asan_tests mpi_tests)

# add_mpi_job(<file's behaviour> <ranks>...)
function(add_mpi_job behaviour)
  foreach(ranks IN LISTS ARGN)
    add_mpi_test(${behaviour}.${ranks}
      ${mpiexec} ${ranks} $<TARGET_FILE:mpi_tests> --source-file=*/${behaviour}_test.cpp)
  endforeach()
endfunction()

add_mpi_job(conformance 1 2 3 6 17)
add_mpi_job(no_hang 2 3)
add_mpi_job(alone 3)
add_mpi_job(checkpoint 3)
add_mpi_job(borrowing 3)
add_mpi_job(split 4)
add_mpi_job(memory 2)
add_mpi_job(shortage 2)
add_mpi_job(finalize 2)
add_mpi_job(lifetime 2)
add_mpi_job(standard 2)
shardopt_mark_slow(mpi.conformance.6 mpi.conformance.17 mpi.memory.2 mpi.shortage.2)
set_tests_properties(mpi.shortage.2 PROPERTIES PROCESSORS 1 COST 100)  # It mostly waits for timeouts.

shardopt_add_test_program(mpi_docs_tests SOURCES docs/mpi_blocks.cpp LIBRARIES shardopt::mpi)
add_mpi_test(docs ${mpiexec} 2 $<TARGET_FILE:mpi_docs_tests>)

if(SHARDOPT_BUILD_TOOLS)
  shardopt_add_program(network_job SOURCES network/job.cpp LIBRARIES shardopt::checkpoint shardopt::mpi)
  target_compile_options(network_job PRIVATE -O1)
  foreach(check IN ITEMS bytes faults)
    add_test(NAME network.${check} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/network/machines.sh
      $<TARGET_FILE:network_job> $<TARGET_FILE:shardopt_command> ${check})
    set_tests_properties(network.${check} PROPERTIES LABELS "network;slow" SKIP_RETURN_CODE 77 PROCESSORS 2)
  endforeach()
endif()

if(SHARDOPT_BUILD_EXAMPLES)
  add_mpi_test(train_gpt
    ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_gpt.sh $<TARGET_FILE:train_gpt> mpi ${mpiexec})
  add_mpi_test(preemption
    ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_gpt.sh $<TARGET_FILE:train_gpt> preemption ${mpiexec})
  shardopt_mark_slow(mpi.preemption)
  add_test(NAME network.train_gpt COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/network/train_gpt.sh $<TARGET_FILE:train_gpt>)
  set_tests_properties(network.train_gpt PROPERTIES LABELS "network;slow" SKIP_RETURN_CODE 77)
  if(TARGET train_diffusion)
    add_mpi_test(train_diffusion
      ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_diffusion_mpi.sh $<TARGET_FILE:train_diffusion> ${mpiexec})
    shardopt_mark_slow(mpi.train_diffusion)
  endif()
endif()
