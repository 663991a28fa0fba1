// Stands in for csrc/cuda/ptx.h. Memory is touched here, where the sanitizers can see it.
#pragma once

#include <cuda_runtime.h>

#include "api.h"

namespace advmask::gpu::ptx {

using shim::shared_memory;

inline void copy_async(uint4* to, const uint4* from, bool wanted) {
  const uint4 chunk = wanted ? *from : uint4{};
  shim::defer_copy(to, &chunk);
}

inline void wait_for_copies() { shim::land_copies(); }

[[gnu::noinline]] inline void load(shim::Instruction how, unsigned (&to)[4], const uint4* row) {
  shim::require_shared_chunk(row);
  shim::MatrixLoad load;
  load.address = reinterpret_cast<std::uintptr_t>(row);
  std::memcpy(load.row, row, sizeof load.row);
  shim::execute_as_warp(how, &load);
  std::memcpy(to, load.result, sizeof to);
}

inline void load_matrices(unsigned (&to)[4], const uint4* row) { load(shim::ldmatrix, to, row); }

inline void load_matrices_transposed(unsigned (&to)[4], const uint4* row) {
  load(shim::ldmatrix_trans, to, row);
}

template <Format F>
[[gnu::noinline]] void multiply_add(float* c, const unsigned (&a)[4], const unsigned* b) {
  shim::MatrixProduct product = {
      F == Format::bfloat16, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}, {c[0], c[1], c[2], c[3]}};
  shim::execute_as_warp(shim::mma_m16n8k16, &product);
  std::memcpy(c, product.c, sizeof product.c);
}

template <Format F>
unsigned pack(float low, float high) {
  const unsigned upper = shim::round_to_half(high, F == Format::bfloat16);
  return upper << 16 | shim::round_to_half(low, F == Format::bfloat16);
}

inline float widen_float16(std::uint16_t bits) { return shim::from_half(bits, false); }

inline float exp2(float x) { return x < -126 ? 0 : exp2f(x); }  // subnormals are flushed

}  // namespace advmask::gpu::ptx
