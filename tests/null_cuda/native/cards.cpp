// What the cards are, and the books on their memory.
#include "cards.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

Cards cards;
thread_local int current_device;

static std::mutex books;
static auto& blocks = *new std::map<char*, Block>;  // never destroyed, since torch frees memory at exit

int new_memory_file(size_t size, int device) {
  std::lock_guard lock(books);
  if (device != HOST && cards.used + (int64_t)size > cards.capacity) return -1;
  int file = memfd_create("null-cuda", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, size + 1)) return -1;  // one byte more, since nothing maps zero bytes
  (device == HOST ? cards.pinned : cards.used) += size;
  cards.peak_pinned = std::max(cards.peak_pinned, cards.pinned);
  return file;
}

void close_memory_file(const Block& block) {
  std::lock_guard lock(books);
  (block.device == HOST ? cards.pinned : cards.used) -= block.size;
  close(block.file);
}

void remember_block(const Block& block) {
  std::lock_guard lock(books);
  blocks[block.start] = block;
}

void forget_block(const Block& block) {
  std::lock_guard lock(books);
  blocks.erase(block.start);
}

Block block_of(const void* pointer) {
  std::lock_guard lock(books);
  auto next = blocks.upper_bound((char*)pointer);
  if (next == blocks.begin()) return {};
  const Block& block = std::prev(next)->second;
  return pointer <= block.start + block.size ? block : Block{};
}

// The runtime and the driver number their attributes alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

// Counts a launch, and refuses a grid that a card would refuse.
int launch(dim3 grid) {
  cards.launches++;
  bool valid = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535;
  return valid ? cudaSuccess : cudaErrorInvalidConfiguration;
}

uintptr_t new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return last += 16;
}
