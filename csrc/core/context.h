// Where a launcher runs: a device, made current for the call, and a stream on it.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace hpc {

constexpr int kMaxDevices = 64;

struct Context {
  int device;
  cudaStream_t stream;
};

// Makes a device current, on a thread that has never used CUDA too, and restores the old context.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext restore_ = nullptr;
};

// A driver function by name, so that the library loads on machines that have no driver.
void* driver_function(const char* name);

}  // namespace hpc
