// The schedule is as hostile as CUDA allows. Each warp runs all the way to its next barrier before
// another starts, in an order that reverses from block to block, so a missing barrier makes some
// warp read shared memory while it still holds NaN.
#include "machine.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

dim3 threadIdx, blockIdx, blockDim;

namespace shim {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr std::size_t kStackBytes = 256 * 1024;

enum class Stop { instruction, barrier, exit };

struct Copy {
  void* to;
  char bytes[16];
};

struct Thread {
  void* resume_point[5];
  char* stack;
  Stop stop;
  Instruction instruction;
  void* operand;
  std::vector<Copy> copies;
};

Thread threads[kMostThreads];
void* scheduler[5];
void (*current_kernel)(void*);
void* current_argument;
char* shared;
std::size_t shared_bytes;

// swapcontext makes a system call each time, and these switches number hundreds of millions.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void stop_at(Stop stop) {
  Thread& self = threads[threadIdx.x];
  self.stop = stop;
  if (!__builtin_setjmp(self.resume_point)) jump(scheduler);
}

void run_kernels_forever() {
  for (;;) {
    current_kernel(current_argument);
    if (!threads[threadIdx.x].copies.empty()) fail("a thread left with copies in flight");
    stop_at(Stop::exit);
  }
}

[[gnu::noinline]] void start(Thread& thread) {
  static ucontext_t context;
  thread.stack = static_cast<char*>(std::malloc(kStackBytes));
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, kStackBytes};
  makecontext(&context, run_kernels_forever, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned index) {
  threadIdx.x = index;
  if (__builtin_setjmp(scheduler)) return;
  Thread& thread = threads[threadIdx.x];
  if (thread.stack) jump(thread.resume_point);
  else start(thread);
}

Stop run_warp(unsigned warp) {
  const Thread* const lanes = threads + warp * kLanes;
  for (;;) {
    void* operands[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      resume(warp * kLanes + lane);
      operands[lane] = lanes[lane].operand;
      if (lanes[lane].stop != lanes->stop || lanes[lane].instruction != lanes->instruction) {
        fail("the lanes of a warp went separate ways");
      }
    }
    if (lanes->stop != Stop::instruction) return lanes->stop;
    lanes->instruction(operands);
  }
}

void run_block() {
  std::memset(shared, 0xff, shared_bytes);  // NaN in float16, bfloat16 and float32
  const unsigned warps = blockDim.x / kLanes;
  for (;;) {
    unsigned waiting = 0;
    for (unsigned i = 0; i < warps; ++i) {
      waiting += run_warp(blockIdx.x % 2 ? warps - 1 - i : i) == Stop::barrier;
    }
    if (waiting == 0) return;
    if (waiting < warps) fail("a warp left while others wait at a barrier");
  }
}

}  // namespace

void fail(const char* reason) {
  std::fprintf(stderr, "\nshim: %s (block %u, thread %u)\n", reason, blockIdx.x, threadIdx.x);
  std::_Exit(1);
}

void run_grid(void (*kernel)(void*), void* argument, dim3 grid, dim3 block, std::size_t bytes) {
  if (block.x % kLanes || block.x > kMostThreads) fail("a block is not 1 to 32 whole warps");
  current_kernel = kernel, current_argument = argument;
  blockDim = block;
  // Exactly sized, so that AddressSanitizer guards both ends.
  shared_bytes = bytes;
  if (posix_memalign(reinterpret_cast<void**>(&shared), 128, bytes)) fail("out of memory");
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  std::free(shared);
}

char* shared_memory() { return shared; }

void require_shared_chunk(const void* address) {
  const auto offset = static_cast<const char*>(address) - shared;
  if (offset < 0 || std::size_t(offset) + 16 > shared_bytes) fail("outside shared memory");
  if (offset % 16) fail("a shared address is not a multiple of 16");
}

void execute_as_warp(Instruction instruction, void* operand) {
  threads[threadIdx.x].instruction = instruction;
  threads[threadIdx.x].operand = operand;
  stop_at(Stop::instruction);
}

void barrier() { stop_at(Stop::barrier); }

void defer_copy(void* to, const void* sixteen_bytes) {
  require_shared_chunk(to);
  Copy copy{to, {}};
  std::memcpy(copy.bytes, sixteen_bytes, sizeof copy.bytes);
  threads[threadIdx.x].copies.push_back(copy);
}

void land_copies() {
  std::vector<Copy>& copies = threads[threadIdx.x].copies;
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.bytes, sizeof copy.bytes);
  copies.clear();
}

}  // namespace shim
