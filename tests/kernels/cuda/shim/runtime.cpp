// A few pretend devices, and the rules by which CUDA refuses a launch.
#include <cuda_runtime.h>

#include <iterator>
#include <map>

namespace {

struct Device {
  int major, most_shared_bytes;
  std::map<const void*, int> allowed_shared_bytes = {};
};

// In the order of plugin.Gpu. Device n has one stream, whose handle is kFirstStream + n.
Device devices[] = {{7, 64 * 1024}, {8, 163 * 1024}, {8, 99 * 1024}, {9, 227 * 1024}};
constexpr std::intptr_t kFirstStream = 1000;
int current = 0;

bool exists(int device) { return 0 <= device && device < int(std::size(devices)); }

}  // namespace

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return "invalid device ordinal";
  current = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  if (!exists(device)) return "invalid device ordinal";
  const Device& found = devices[device];
  *value = which == cudaDevAttrComputeCapabilityMajor ? found.major : found.most_shared_bytes;
  return cudaSuccess;
}

cudaError_t shim::allow_shared_memory(const void* kernel, int bytes) {
  if (bytes > devices[current].most_shared_bytes) return "invalid argument";
  devices[current].allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t shim::check_launch(const void* kernel, const cudaLaunchConfig_t& config) {
  const auto [grid, block, bytes, stream] = config;
  Device& device = devices[current];
  if (device.major < 8) return "no kernel image is available";
  if (reinterpret_cast<std::intptr_t>(stream) != kFirstStream + current) return "invalid stream";
  if (grid.x == 0 || grid.x >> 31 || block.x == 0) return "invalid configuration";
  const std::size_t allowed = device.allowed_shared_bytes.emplace(kernel, 48 * 1024).first->second;
  return bytes > allowed ? "too much shared memory" : cudaSuccess;
}
