// Stands in for CUDA's header: the keywords, intrinsics and runtime calls that csrc/cuda uses.
#pragma once

#include <cmath>
#include <cstring>

#include "instructions.h"
#include "machine.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __log2f log2f

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) float2 {
  float x, y;
};

inline float __fdividef(float x, float y) { return x * (1 / y); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void __syncthreads() { shim::barrier(); }

[[gnu::noinline]] inline unsigned exchange(shim::Instruction how, unsigned lanes, unsigned value,
                                           int distance) {
  if (lanes != 0xffffffff) shim::fail("only whole warps are modelled");
  shim::Exchange operand = {value, distance, 0};
  shim::execute_as_warp(how, &operand);
  return operand.result;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return __builtin_bit_cast(T, exchange(shim::shuffle_butterfly, lanes, bits, distance));
}

inline unsigned __ballot_sync(unsigned lanes, int vote) {
  return exchange(shim::ballot, lanes, vote, 0);
}

using cudaError_t = const char*;  // the message itself
using cudaStream_t = struct Stream*;
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t status) { return status; }
extern "C" cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);

namespace shim {
cudaError_t allow_shared_memory(const void* kernel, int bytes);
cudaError_t check_launch(const void* kernel, const cudaLaunchConfig_t& config);
}  // namespace shim

template <class Pass>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Pass), cudaFuncAttribute, int bytes) {
  return shim::allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Pass>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Pass), Pass pass) {
  const void* const name = reinterpret_cast<const void*>(kernel);
  if (cudaError_t error = shim::check_launch(name, *config)) return error;
  auto body = [&] { kernel(pass); };
  shim::run_grid([](void* f) { (*static_cast<decltype(body)*>(f))(); }, &body, config->gridDim,
                 config->blockDim, config->dynamicSmemBytes);
  return cudaSuccess;
}
