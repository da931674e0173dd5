// H100s that run no kernel. Device memory is host memory, so copies are real, and every call is synchronous.
// The library is loaded before torch, and so its functions take the place of NVIDIA's.
// Each declares only the leading arguments that it reads, which the C calling convention allows.
#pragma once
#include <driver_types.h>

#include <cstddef>
#include <cstdint>

#define API extern "C" __attribute__((visibility("default")))
#define SUCCEEDS(name) API int name() { return 0; }
#define GIVES(name, type, value) API int name(type* out) { *out = (type)(value); return 0; }

// Mirrored by `Cards` in library.py.
struct Cards {
  int64_t count, capacity, largest_copy, used, pinned, peak_pinned, launches, waits, pcie_bytes;
};
API Cards cards;

constexpr int HOST = -1;  // the "device" of pinned memory
constexpr int DRIVER_VERSION = 13020;

// Every allocation is a file in memory, so that another process can map it.
struct Block {
  char* start;  // null when a pointer lies in no block
  size_t size;
  int device, file;
};

extern thread_local int current_device;

int new_memory_file(size_t size, int device);  // -1 when the card is full
void close_memory_file(const Block& block);
void remember_block(const Block& block);
void forget_block(const Block& block);
Block block_of(const void* pointer);

int attribute(int which);
int launch(dim3 grid);
uintptr_t new_handle();
