// A GPU in miniature: runs a block's threads as fibers on one host thread.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

extern dim3 threadIdx, blockIdx, blockDim;

namespace shim {

constexpr int kLanes = 32;

[[noreturn]] void fail(const char* reason);

void run_grid(void (*kernel)(void*), void* argument, dim3 grid, dim3 block, std::size_t shared);

char* shared_memory();
void require_shared_chunk(const void* address);

// An instruction that a warp executes as one, on an operand from each lane.
using Instruction = void (*)(void* const* operands);
void execute_as_warp(Instruction instruction, void* operand);
void barrier();

void defer_copy(void* to, const void* sixteen_bytes);
void land_copies();

}  // namespace shim
