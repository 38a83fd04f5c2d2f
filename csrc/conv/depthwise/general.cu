// Any stride, dilation, channel multiplier and layout; and the last step of every weight gradient.
#include "conv/depthwise/definition.cuh"
#include "conv/depthwise/warp.cuh"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/activation.cuh"
#include "device/pack.cuh"

namespace hpc::conv::depthwise {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

template <class T>
__global__ void __launch_bounds__(kThreads)
    filter_kernel(const __grid_constant__ Task task, int channels, bool channels_last) {
  const Pass& pass = task.pass;
  int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto take = [&](unsigned size) {
    const int digit = static_cast<uint64_t>(index) % size;
    index = static_cast<uint64_t>(index) / size;
    return digit;
  };
  int channel = channels_last ? take(channels) : 0;
  const int column = take(pass.columns.target), row = take(pass.rows.target);
  if (!channels_last) channel = take(channels);
  await_prior_kernels();
  if (index >= pass.images) return;

  const int image = index, count = pass.transposed ? pass.multiplier : 1;
  float sum = 0;
#pragma unroll 1
  for (int filter = channel * count; filter < (channel + 1) * count; ++filter) {
    const int read = pass.transposed ? filter : filter / pass.multiplier;
    sum += filtered_at(task, task.source.plane<T>(image, read), filter, row, column);
  }
  const auto at = [&](const Image& tensor) {
    return tensor.plane<T>(image, channel) + row * tensor.strides.row +
           column * tensor.strides.column;
  };
  if (task.filter.bias) sum += static_cast<float>(static_cast<const T*>(task.filter.bias)[channel]);
  if (task.partner.data) sum += static_cast<float>(*at(task.partner));
  if (task.filter.kept) *at({task.filter.kept, task.out.strides}) = sum;
  with_activation(task.filter.activation,
                  [&]<Activation kKind>() { sum = activate<kKind, T>(sum); });
  *at(task.out) = sum;
}

struct Stride {
  int first, step;
};

// A tap's gradient, over some of the columns in some of all images' rows. One past the last tap is
// the bias, in a pass that is not transposed.
template <class T>
__device__ __forceinline__ float correlated(const Task& task, int filter, int tap, Stride lines,
                                            Stride columns) {
  const Pass& pass = task.pass;
  const int r = tap / pass.columns.taps, s = tap % pass.columns.taps;
  const bool is_bias = r == pass.rows.taps;
  const int channel = filter / pass.multiplier, count = pass.images * pass.rows.target;
  float total = 0;
#pragma unroll 1
  for (int line = lines.first; line < count && !isnan(total); line += lines.step) {
    const int image = line / pass.rows.target, row = line % pass.rows.target;
    const int h = is_bias ? 0 : source_of(pass.rows, pass.transposed, row, r);
    if (h < 0) continue;
    const T* source = task.source.plane<T>(image, channel) + h * task.source.strides.row;
    const T* partner = task.partner.plane<T>(image, filter) + row * task.partner.strides.row;
    float sum = 0;
#pragma unroll 4
    for (int column = columns.first; column < pass.columns.target; column += columns.step) {
      const int w = is_bias ? 0 : source_of(pass.columns, pass.transposed, column, s);
      const float value = source[max(w, 0) * task.source.strides.column];
      const float other = partner[column * task.partner.strides.column];
      if (w >= 0) sum = fmaf(is_bias ? 1.0f : value, other, sum);
    }
    total += sum;
  }
  return total;
}

// Every warp gets the sum, lane by lane, of all warps' values.
__device__ __forceinline__ float across_warps(float value) {
  __shared__ float values[kWarps][kWarpSize];
  __syncthreads();
  values[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] = value;
  __syncthreads();
  float total = 0;
  for (const auto& warp : values) total += warp[threadIdx.x % kWarpSize];
  return total;
}

// A block has one tap, of a filter for each lane or of one filter.
template <class T>
__global__ void __launch_bounds__(kThreads)
    correlate_kernel(const __grid_constant__ Task task, int groups, bool channels_last) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int tap = blockIdx.x % (task.taps() + 1), rest = blockIdx.x / (task.taps() + 1);
  const int group = rest % groups, part = rest / groups;
  const int filter = channels_last ? group * kWarpSize + lane : group;
  const Stride lines{part * kWarps + warp, task.gradients.parts * kWarps};
  const Stride columns = channels_last ? Stride{0, 1} : Stride{lane, kWarpSize};
  await_prior_kernels();
  const bool exists = filter < task.pass.filters;
  float sum = across_warps(exists ? correlated<T>(task, filter, tap, lines, columns) : 0);
  if (!channels_last) sum = warp_sum(sum);
  if (exists && warp == 0 && (channels_last || lane == 0)) task.partials(part, filter)[tap] = sum;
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
  sum = across_warps(sum);

  // A zero times an inf is NaN, so any other sum is as it should be.
  unsigned doubtful = __ballot_sync(kFullWarp, isnan(sum) && tap < taps);
  for (; doubtful; doubtful &= doubtful - 1) {
    const int owner = __ffs(doubtful) - 1;
    const float share =
        correlated<T>(task, __shfl_sync(kFullWarp, filter, owner),
                      __shfl_sync(kFullWarp, tap, owner), {warp, kWarps}, {lane, kWarpSize});
    const float total = warp_sum(across_warps(share));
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

void general(const Context& context, const Tiled<Spread>& params) {
  const Task& task = params.task;
  const Pass& pass = task.pass;
  const bool channels_last = params.tiling.channels_last;
  dispatch_float(pass.dtype, [&]<class T>() {
    if (task.gradients.partials) {
      const int groups = channels_last ? ceil_div(pass.filters, kWarpSize) : pass.filters;
      const int64_t blocks = int64_t{groups} * task.gradients.parts * (task.taps() + 1);
      launch<correlate_kernel<T>>(context, {blocks, kThreads}, task, groups, channels_last);
    } else {
      const int channels = pass.transposed ? pass.filters / pass.multiplier : pass.filters;
      const int64_t places = int64_t{pass.images} * pass.rows.target * pass.columns.target;
      launch<filter_kernel<T>>(context, {ceil_div(places * channels, kThreads), kThreads}, task,
                               channels, channels_last);
    }
  });
  finish_gradients(context, task);
}

}  // namespace hpc::conv::depthwise
