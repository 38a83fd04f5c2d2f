#include "gemm/thin/part_sum.h"

#include "core/launch.cuh"
#include "core/rows.h"
#include "gemm/thin/output.cuh"
#include "tile/sm90/cluster_sum.cuh"

namespace hpc::thin {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 8;

// A warp takes 2^shift quads, and its other lanes share their parts.
template <class Out>
__global__ void __launch_bounds__(kThreads)
    part_sum_kernel(const float4* partials, int parts, int quads, int shift,
                    const __grid_constant__ Output output) {
  const int lane = threadIdx.x % kWarpSize,
            warp = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  const int first_part = lane >> shift, part_step = kWarpSize >> shift;
  const int quad = (warp << shift) + lane - (first_part << shift);
  const unsigned row_quads = ceil_div(output.size.n, kQuad), row = quad / row_quads;
  OutputRun<Out, kQuad> run(output, row / output.size.m, row % output.size.m,
                            quad % row_quads * kQuad);
  const bool finishes = quad < quads && first_part == 0;
  run.settle_addresses();
  // The next kernel can prefetch while memory would otherwise idle.
  admit_next_kernel();
  await_prior_kernels(false);
  if (finishes) run.load_addends();
  float4 sum = {};
#pragma unroll 1
  for (int first = first_part; first < parts && quad < quads; first += kLoadsInFlight * part_step) {
    float4 terms[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int part = first + i * part_step;
      if (part < parts) terms[i] = partials[part * quads + quad];
    }
#pragma unroll
    for (const float4& term : terms) sum += term;
  }
  auto sums = bits_as<Pack<float, kQuad>>(sum);
#pragma unroll 1
  for (int distance = 1 << shift; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (float& value : sums.words) value += __shfl_xor_sync(kFullWarp, value, distance);
  }
  if (finishes) run.finish(sums);
}

}  // namespace

void sum_parts(const Context& context, const float* partials, int parts, const Output& output,
               DType dtype) {
  if (parts == 1) return;
  const ProductSize& size = output.size;
  const int64_t quads = int64_t{size.batch} * size.m * ceil_div(size.n, kQuad);
  require(quads * parts < 1 << 26, "fewer than 2^28 partial sums");
  int shift = 5;
  while (shift > 0 && (kWarpSize >> shift) * kLoadsInFlight < parts) --shift;
  const int64_t blocks = ceil_div(quads, (kThreads / kWarpSize) << shift);
  dispatch_float(output.is_fp32 ? DType::kFp32 : dtype, [&]<class Out>() {
    launch<part_sum_kernel<Out>>(context, {blocks, kThreads},
                                 reinterpret_cast<const float4*>(partials), parts,
                                 static_cast<int>(quads), shift, output);
  });
}

}  // namespace hpc::thin
