// The last step of every weight gradient: the partial sums, added in a fixed order.
#include "conv/depthwise/definition.cuh"
#include "conv/depthwise/warp.cuh"
#include "core/launch.cuh"
#include "core/rows.h"

namespace hpc::conv::depthwise {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

// The thread's share of one tap's gradient, by its definition.
template <class T>
__device__ __forceinline__ float correlated(const Task& task, int filter, int tap) {
  const Pass& pass = task.pass;
  const int r = tap / pass.columns.taps, s = tap % pass.columns.taps;
  const int channel = filter / pass.multiplier, lines = pass.images * pass.rows.target;
  float total = 0;
  for (int line = threadIdx.x / kWarpSize; line < lines; line += kWarps) {
    const int image = line / pass.rows.target, row = line % pass.rows.target;
    const int h = source_of(pass.rows, pass.transposed, row, r);
    if (h < 0) continue;
    const T* source = task.source.plane<T>(image, channel) + h * task.source.strides.row;
    const T* partner = task.partner.plane<T>(image, filter) + row * task.partner.strides.row;
#pragma unroll 1
    for (int column = threadIdx.x % kWarpSize; column < pass.columns.target; column += kWarpSize) {
      const int w = source_of(pass.columns, pass.transposed, column, s);
      if (w < 0) continue;
      total = fmaf(source[w * task.source.strides.column],
                   partner[column * task.partner.strides.column], total);
    }
    if (__any_sync(kFullWarp, isnan(total))) break;
  }
  return total;
}

// A lane has one of the partials' columns, and the warps share out the parts.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) finish_kernel(const __grid_constant__ Task task) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, taps = task.taps();
  const int columns = task.pass.filters * (taps + 1), column = blockIdx.x * kWarpSize + lane;
  const int filter = column / (taps + 1), tap = column % (taps + 1);
  const int parts = column < columns ? task.gradients.parts : 0;
  await_prior_kernels();

  constexpr int kLoadsInFlight = 8;
  float sum = 0;
#pragma unroll 1
  for (int first = warp; first < parts; first += kLoadsInFlight * kWarps) {
    float values[kLoadsInFlight], batch = 0;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int part = first + i * kWarps;
      values[i] = part < parts ? task.partials(part, 0)[column] : 0;
    }
    for (const float value : values) batch += value;
    sum += batch;
  }
  sum = across_warps<kWarps>(sum);

  // A zero times an inf is NaN, so any other sum is as it should be.
  unsigned doubtful = __ballot_sync(kFullWarp, isnan(sum) && tap < taps);
  for (; doubtful; doubtful &= doubtful - 1) {
    const int owner = __ffs(doubtful) - 1;
    const float share = correlated<T>(task, __shfl_sync(kFullWarp, filter, owner),
                                      __shfl_sync(kFullWarp, tap, owner));
    const float total = warp_sum(across_warps<kWarps>(share));
    if (lane == owner) sum = total;
  }
  if (warp > 0 || column >= columns) return;
  if (tap < taps) {
    static_cast<T*>(task.gradients.weight)[filter * taps + task.stored(tap)] = sum;
  } else if (task.gradients.bias) {
    static_cast<T*>(task.gradients.bias)[filter] = sum;
  }
}

}  // namespace

void finish_gradients(const Context& context, const Task& task) {
  if (!task.gradients.partials) return;
  const int64_t columns = int64_t{task.pass.filters} * (task.taps() + 1);
  dispatch_float(task.pass.dtype, [&]<class T>() {
    launch<finish_kernel<T>>(context, {ceil_div(columns, kWarpSize), kThreads}, task);
  });
}

}  // namespace hpc::conv::depthwise
