// The CUDA runtime.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "cards.h"

static thread_local int last_error;
static int record(int error) { return error ? last_error = error : 0; }
API int cudaGetLastError() { return std::exchange(last_error, 0); }
API int cudaPeekAtLastError() { return last_error; }

// Devices.

GIVES(cudaGetDevice, int, current_device)
GIVES(cudaGetDeviceCount, int, cards.count)
GIVES(cudaDriverGetVersion, int, DRIVER_VERSION)
GIVES(cudaDeviceCanAccessPeer, int, 1)
SUCCEEDS(cudaDeviceEnablePeerAccess)

API int cudaSetDevice(int index) {
  if (index >= cards.count) return record(cudaErrorInvalidDevice);
  current_device = index;
  return 0;
}

API int cudaDeviceGetAttribute(int* out, int which) {
  *out = attribute(which);
  return 0;
}

API int cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  *card = {.name = "NVIDIA H100 (null)"};
  card->uuid.bytes[0] = index + 1;
  card->totalGlobalMem = cards.capacity;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->maxBlocksPerMultiProcessor = 32;
  card->l2CacheSize = 50 << 20;
  card->unifiedAddressing = 1;
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

static int do_nothing() { return 0; }

API int cudaGetDriverEntryPointByVersion(char* name, void** out, int, uint64_t, int* status) {
  void* own = dlsym(RTLD_DEFAULT, name);
  *out = own ? own : (void*)do_nothing;
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

// Memory.

static int map_file(void** out, size_t size, int device, int file) {
  *out = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
  remember_block({(char*)*out, size, device, file});
  return 0;
}

static Block unmap(void* pointer) {
  Block block = block_of(pointer);
  if (block.start) {
    forget_block(block);
    munmap(block.start, block.size + 1);
  }
  return block;
}

static int allocate(void** out, size_t size, int device) {
  int file = new_memory_file(size, device);
  return file < 0 ? record(cudaErrorMemoryAllocation) : map_file(out, size, device, file);
}

API int cudaMalloc(void** out, size_t size) { return allocate(out, size, current_device); }
API int cudaHostAlloc(void** out, size_t size) { return allocate(out, size, HOST); }

API int cudaFree(void* pointer) {
  if (Block block = unmap(pointer); block.start) close_memory_file(block);
  return 0;
}
API int cudaFreeHost(void* pointer) { return cudaFree(pointer); }

API int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = cards.capacity;
  *free = cards.capacity - cards.used;
  return 0;
}

API int cudaMemcpy(void* to, void* from, int64_t bytes, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost) cards.pcie_bytes += bytes;
  if (bytes <= cards.largest_copy) memmove(to, from, bytes);
  return 0;
}
API int cudaMemcpyAsync(void* to, void* from, int64_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpy(to, from, bytes, kind);
}

API int cudaMemsetAsync(void* to, int value, int64_t bytes) {
  if (bytes <= cards.largest_copy) memset(to, value, bytes);
  return 0;
}

API int cudaPointerGetAttributes(cudaPointerAttributes* out, void* pointer) {
  Block block = block_of(pointer);
  out->type = block.device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  if (!block.start) out->type = cudaMemoryTypeUnregistered;
  out->device = std::max(block.device, 0);
  out->devicePointer = out->hostPointer = pointer;
  return 0;
}

// Memory shared between processes. A handle names the owner's open file.

struct IpcHandle {
  int process, file;
  size_t size;
  char unused[48];
};
static_assert(sizeof(IpcHandle) == sizeof(cudaIpcMemHandle_t));

API int cudaIpcGetMemHandle(IpcHandle* out, void* pointer) {
  Block block = block_of(pointer);
  *out = {getpid(), block.file, block.size};
  return 0;
}

API int cudaIpcOpenMemHandle(void** out, IpcHandle handle) {
  if (handle.process == getpid()) return record(cudaErrorDeviceUninitialized);  // as on a card
  std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return file < 0 ? record(cudaErrorInvalidResourceHandle) : map_file(out, handle.size, current_device, file);
}

API int cudaIpcCloseMemHandle(void* pointer) {
  if (Block block = unmap(pointer); block.start) close(block.file);
  return 0;
}

// Streams and events. Waits are only counted.

static int count_wait() {
  cards.waits++;
  return 0;
}
API int cudaStreamSynchronize() { return count_wait(); }
API int cudaEventSynchronize() { return count_wait(); }
API int cudaDeviceSynchronize() { return count_wait(); }

API int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}
API int cudaStreamIsCapturing(void*, int* status) { return *status = 0; }
API int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0; }
API int cudaStreamGetPriority(void*, int* priority) { return *priority = 0; }
GIVES(cudaStreamCreateWithPriority, void*, new_handle())
GIVES(cudaStreamCreateWithFlags, void*, new_handle())
GIVES(cudaEventCreateWithFlags, void*, new_handle())
GIVES(cudaIpcOpenEventHandle, void*, new_handle())
GIVES(cudaEventElapsedTime, float, 1)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaIpcGetEventHandle)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// Kernels.

API int cudaLaunchKernel(void*, dim3 grid) { return record(launch(grid)); }
API int __cudaLaunchKernel(void*, dim3 grid) { return record(launch(grid)); }
API int cudaLaunchKernelExC(cudaLaunchConfig_t* config) { return record(launch(config->gridDim)); }

static thread_local cudaLaunchConfig_t pushed;  // what stands between <<< and >>>

API int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return 0;
}

API int cudaFuncGetAttributes(cudaFuncAttributes* out) {
  memset(out, 0, offsetof(cudaFuncAttributes, cacheModeCA));  // later fields differ between releases
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = 90;
  return 0;
}

GIVES(__cudaGetKernel, void*, new_handle())
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
SUCCEEDS(cudaFuncSetAttribute)
