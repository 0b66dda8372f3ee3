#pragma once

// Marks arithmetic that is written once for the host, the SIMD kernels and the GPU. Inlining is
// forced so that the code takes on the instruction set of the kernel that calls it.
#ifdef __CUDACC__
#define SHARDOPT_KERNEL_INLINE __host__ __device__ __forceinline__
#else
#define SHARDOPT_KERNEL_INLINE [[gnu::always_inline]] inline
#endif
