// The CUDA driver, which Triton and torch's run-time kernels call directly, and cuBLAS.
#include <sys/mman.h>

#include "cards.h"

// Devices and contexts.

API int cuDevicePrimaryCtxGetState(int index, int* flags, int* active) {
  *flags = 0;
  *active = index == current_device;
  return 0;
}

API int cuDeviceGetAttribute(int* out, int which) {
  *out = attribute(which);
  return 0;
}

API int cuGetErrorString(int, const char** out) {
  *out = "an error of the null CUDA runtime";
  return 0;
}

API int cuStreamIsCapturing(void*, int* status) { return *status = 0; }
GIVES(cuCtxGetCurrent, void*, 0x10)
GIVES(cuDevicePrimaryCtxRetain, void*, 0x10)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cuDeviceGet, int, current_device)
GIVES(cuDeviceGetCount, int, cards.count)
GIVES(cuDriverGetVersion, int, DRIVER_VERSION)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)

// Kernels.

API int cuFuncGetAttribute(int* out, int which) {
  constexpr int MAX_THREADS = 0, REGISTERS = 4;
  *out = which == MAX_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
  return 0;
}

// Triton asks this of every pointer, and so refuses a CPU tensor as it would on a card.
API int cuPointerGetAttribute(void** out, int, void* pointer) {
  *out = pointer;
  return block_of(pointer).start ? 0 : cudaErrorInvalidValue;
}

API int cuLaunchKernel(void*, unsigned x, unsigned y, unsigned z) { return launch({x, y, z}); }
API int cuLaunchKernelEx(dim3* grid) { return launch(*grid); }
GIVES(cuModuleLoadData, void*, new_handle())
GIVES(cuModuleGetFunction, void*, new_handle())
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuPointerGetAttributes)

// Virtual memory, for the allocator's expandable segments. A handle is the address of a Block.

API int cuMemAddressReserve(void** out, size_t size) {
  *out = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return 0;
}
API int cuMemAddressFree(void* start, size_t size) { return munmap(start, size); }

API int cuMemCreate(Block** out, size_t size) {
  int file = new_memory_file(size, current_device);
  if (file < 0) return cudaErrorMemoryAllocation;
  *out = new Block{nullptr, size, current_device, file};
  return 0;
}

API int cuMemRelease(Block* block) {
  close_memory_file(*block);
  delete block;
  return 0;
}

API int cuMemMap(char* start, size_t size, size_t offset, Block* block) {
  mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, block->file, offset);
  remember_block({start, size, block->device, -1});  // with no file: cudaIpcGetMemHandle cannot share such memory
  return 0;
}

API int cuMemUnmap(char* start, size_t size) {
  forget_block({start});
  mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return 0;
}

GIVES(cuMemGetAllocationGranularity, size_t, 2 << 20)
SUCCEEDS(cuMemSetAccess)

// cuBLAS.

#define LAUNCHES(name) API int name() { return launch({}); }
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasStrsm_v2)
LAUNCHES(cublasStrsmBatched)
LAUNCHES(cublasLtMatmul)

API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

GIVES(cublasCreate_v2, void*, new_handle())
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
