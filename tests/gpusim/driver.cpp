// The few calls of the driver's that PyTorch makes itself.

#include <cuda.h>

#include "counts.hpp"

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned* /*flags*/, int* active) {
  *active = gpusim_has_context(dev) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  static int context = 0;
  *pctx = reinterpret_cast<CUcontext>(&context);
  return CUDA_SUCCESS;
}
