// Host-side failures. The binding turns them into Python's RuntimeError.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace hpc {

// For what the Python side has already promised: a failure here is a bug in hpc_ops.
inline void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(std::string("internal error: expected ") + what);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report this failure again.
  std::string message =
      std::string("CUDA error while ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInsufficientDriver) {
    message += ". `python -m hpc_ops doctor` says how to fix this";
  }
  throw std::runtime_error(message);
}

}  // namespace hpc
