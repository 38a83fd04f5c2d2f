#include "core/context.h"

#include "core/error.h"

namespace hpc {

void* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "looking up a driver function");
  require(function != nullptr, "a driver for CUDA 12 or later");
  return function;
}

DeviceGuard::DeviceGuard(int device) {
  require(device >= 0 && device < kMaxDevices, "a CUDA device index under 64");
  static const auto get_context =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  get_context(&context);
  int current = -1;
  if (context != nullptr) check_cuda(cudaGetDevice(&current), "reading the current device");
  if (current == device) return;
  check_cuda(cudaSetDevice(device), "selecting the device");
  restore_ = context;
}

DeviceGuard::~DeviceGuard() {
  if (restore_ == nullptr) return;
  static const auto set_context =
      reinterpret_cast<decltype(&cuCtxSetCurrent)>(driver_function("cuCtxSetCurrent"));
  set_context(restore_);
}

}  // namespace hpc
