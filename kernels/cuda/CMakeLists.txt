shardopt_add_component(cuda STATIC add.cu normalize.cu quantize.cu reduce.cu update.cu)
shardopt_compile_once(cuda SHARDOPT_COMPILED_CUDA=$<BOOL:${shardopt_with_nccl}> cuda_device.cpp cuda_group.cpp)
target_include_directories(shardopt_cuda PRIVATE ${shardopt_rules_folder})
target_link_libraries(shardopt_cuda PUBLIC shardopt::shardopt CUDA::cudart ${CMAKE_DL_LIBS})
target_compile_definitions(shardopt_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:SHARDOPT_GPU_KERNELS>)
# After a parent project's --use_fast_math, which would flush subnormals and so change the bits.
target_compile_options(shardopt_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--ftz=false;--prec-div=true;--prec-sqrt=true>")

if(shardopt_with_nccl)
  target_link_libraries(shardopt_cuda PUBLIC NCCL::NCCL)
  target_compile_definitions(shardopt_cuda PUBLIC SHARDOPT_WITH_NCCL)
endif()
