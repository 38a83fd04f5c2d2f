// Sums each row of INT8 codes. A warp takes a row.
#include "core/launch.cuh"
#include "quant/convert/convert.h"
#include "quant/convert/octet.cuh"

namespace hpc::quant::convert {
namespace {

constexpr int kWarps = 4, kLoads = 8;

__global__ void __launch_bounds__(kWarps* kWarpSize) code_sums_kernel(const SumsParams params) {
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  await_prior_kernels();
  if (row >= params.rows) return;
  constexpr int kOnes = 0x01010101, kStep = kWarpSize * kOctet;
  const uint8_t* source = params.codes.row<uint8_t>(row) + lane * kOctet;
  int sum = 0;
  for (int left = params.columns - lane * kOctet; left > 0; left -= kLoads * kStep) {
    Codes codes[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) codes[i] = load_codes(source + i * kStep, left - i * kStep);
#pragma unroll
    for (const Codes& each : codes) {
      sum = __dp4a(int(each.x), kOnes, __dp4a(int(each.y), kOnes, sum));
    }
    source += kLoads * kStep;
  }
  sum = __reduce_add_sync(kFullWarp, sum);
  if (lane == 0) params.sums[row] = sum;
}

}  // namespace

void code_sums(const Context& context, const SumsParams& params) {
  launch<code_sums_kernel>(context, {ceil_div(params.rows, kWarps), kWarps * kWarpSize}, params);
}

}  // namespace hpc::quant::convert
