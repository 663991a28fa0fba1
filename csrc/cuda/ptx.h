// All the inline PTX, one instruction a function. The tests run the kernels on the host by putting
// their own ptx.h on the include path, so it is always included with angle brackets.
#pragma once

#include <cuda_runtime.h>

#include "api.h"

namespace advmask::gpu::ptx {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts a copy from global to shared memory, past the registers and L1. Unless `wanted`, it reads
// nothing and writes zeros.
__device__ __forceinline__ void copy_async(uint4* to, const uint4* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies only.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Four 8×8 matrices. Lanes 8m to 8m + 7 point at the rows of the one that goes to to[m].
__device__ __forceinline__ void load_matrices(unsigned (&to)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(unsigned (&to)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

#define ADVMASK_MMA(type)                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "     \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c[16×8] += a[16×16] b[16×8]. A lane holds four floats of c, and two words of b.
template <Format F>
__device__ __forceinline__ void multiply_add(float* c, const unsigned (&a)[4], const unsigned* b) {
  if constexpr (F == Format::float16) ADVMASK_MMA("f16");
  else ADVMASK_MMA("bf16");
}

#undef ADVMASK_MMA

// Rounds to nearest. The instruction takes the high half first.
template <Format F>
__device__ __forceinline__ unsigned pack(float low, float high) {
  unsigned pair;
  if constexpr (F == Format::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ __forceinline__ float widen_float16(std::uint16_t bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

__device__ __forceinline__ float exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace advmask::gpu::ptx
