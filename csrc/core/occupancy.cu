#include "core/occupancy.h"

#include "core/launch.cuh"

namespace hpc {
namespace {

// Over half of a Hopper multiprocessor's shared memory, so that no second block fits.
constexpr int kFillingSharedBytes = 160 * 1024;

__global__ void never_launched() {}

}  // namespace

int resident_clusters(const Context& context, const ClusterQuery& query) {
  prepare_kernel<never_launched>(context.device);
  cudaLaunchAttribute attribute = cluster_attribute(query.cluster);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(query.cluster);
  config.blockDim = dim3(128);
  config.dynamicSmemBytes = kFillingSharedBytes;
  config.attrs = &attribute;
  config.numAttrs = 1;
  int clusters = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&clusters, never_launched, &config),
             "counting resident clusters");
  return clusters;
}

}  // namespace hpc
