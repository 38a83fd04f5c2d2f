// The checked launch that every kernel goes through.
#pragma once

#include <atomic>
#include <climits>
#include <cstdint>

#include "core/context.h"
#include "core/error.h"

namespace hpc {

struct LaunchShape {
  int64_t blocks;  // Grids are one-dimensional: the other two dimensions stop at 65535.
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Lifts the kernel's limit on shared memory, once for each device. Returns whether its code was
// compiled for Hopper or later, which older PTX running on such a card was not.
template <auto kKernel>
bool prepare_kernel(int device) {
  static std::atomic<int> compiled_for[kMaxDevices];
  int architecture = compiled_for[device].load(std::memory_order_acquire);
  if (architecture == 0) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kKernel), "loading a kernel");
    int limit = 0;
    check_cuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
               "reading the card's shared memory");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    limit - static_cast<int>(attributes.sharedSizeBytes)),
               "granting shared memory");
    architecture = attributes.ptxVersion;
    compiled_for[device].store(architecture, std::memory_order_release);
  }
  return architecture >= 90;
}

inline cudaLaunchAttribute cluster_attribute(unsigned size) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {size, 1, 1};
  return attribute;
}

// On Hopper the kernel may start while the one before it still runs, so every thread of it must
// call await_prior_kernels() before it touches global memory or exits.
template <auto kKernel, class... Arguments>
void launch(const Context& context, const LaunchShape& shape, const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  require(shape.blocks <= INT_MAX, "a grid of fewer than 2^31 blocks");
  const bool hopper_code = prepare_kernel<kKernel>(context.device);
  require(hopper_code || shape.cluster == 1, "a build for sm_90, since the plan uses clusters");

  cudaLaunchAttribute attributes[2] = {{}, cluster_attribute(shape.cluster)};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream;
  config.attrs = attributes;
  config.numAttrs = hopper_code + (shape.cluster > 1);
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

// Once every block has called this or exited, the next kernel may start its own preamble.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until earlier kernels of the stream have finished and their writes are visible.
__device__ __forceinline__ void await_prior_kernels(bool admits_next = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (admits_next) admit_next_kernel();
}

}  // namespace hpc
