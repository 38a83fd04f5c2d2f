// Any filter, stride, dilation, channel multiplier and layout, straight from global memory.
#include "conv/depthwise/depthwise.h"
#include "conv/depthwise/warp.cuh"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/activation.cuh"

namespace hpc::conv::depthwise {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kTeeth = 8, kLoadsInFlight = 4;

// The task, turned so that combs run down its columns.
struct Job : Task, Combs {
  int row_taps, column_taps;  // How far apart the filter's rows and columns are.

  explicit Job(const Tiled<Combs>& params)
      : Task(params.task), Combs(params.tiling), row_taps(pass.columns.taps), column_taps(1) {
    if (along_rows) return;
    std::swap(pass.rows, pass.columns), std::swap(row_taps, column_taps);
    for (Image* each : {&source, &out, &partner})
      std::swap(each->strides.row, each->strides.column);
  }

  __device__ int first_place(unsigned comb) const {
    return comb % place_phases + comb / place_phases * places * place_step;
  }
};

// Where the tap reads the source, even outside it. Returns false if that falls between two places.
__device__ __forceinline__ bool locate(const Window& window, bool transposed, int place, int tap,
                                       int& at) {
  at = place * (transposed ? 1 : window.stride) + tap * window.dilation - window.padding;
  if (!transposed || window.stride == 1) return true;
  const bool is_whole = at % window.stride == 0;
  at /= window.stride;
  return is_whole;
}

// Evenly spaced elements, which are zero where their index is not under `end`.
template <class T>
struct Sequence {
  const T* at;
  int64_t stride;
  unsigned index, step, end;

  __device__ Sequence(const T* origin, int64_t stride, int index, int step, int end)
      : at(origin + index * stride), stride(stride * step), index(index), step(step), end(end) {}

  __device__ bool has_more() const { return index < end; }

  __device__ __forceinline__ T take() {
    const T value = has_more() ? *at : T{};
    at += stride, index += step;
    return value;
  }
};

// Adds source[j + k] * factors[k] to sums[j], for all k that `factors` has. Returns their sum.
template <class T>
__device__ __forceinline__ float add_products(Sequence<T> source, Sequence<T> factors,
                                              float (&sums)[kTeeth]) {
  float values[kTeeth - 1 + kLoadsInFlight], own[kTeeth] = {}, total = 0;
#pragma unroll
  for (int j = 0; j < kTeeth - 1; ++j) values[j + kLoadsInFlight] = source.take();
#pragma unroll 1
  while (factors.has_more()) {
    float scales[kLoadsInFlight];
    bool exists[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kTeeth - 1; ++j) values[j] = values[j + kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      exists[k] = factors.has_more();
      values[kTeeth - 1 + k] = source.take(), scales[k] = factors.take();
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      total += scales[k];
#pragma unroll
      for (int j = 0; j < kTeeth; ++j) {
        if (exists[k]) own[j] = fmaf(values[j + k], scales[k], own[j]);
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kTeeth; ++j) sums[j] += own[j];
  return total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    filter_kernel(const __grid_constant__ Job job, int channels) {
  const Pass& pass = job.pass;
  uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto take = [&](unsigned size) {
    const int digit = index % size;
    index /= size;
    return digit;
  };
  int channel = job.channels_last ? take(channels) : 0;
  int comb = job.along_rows ? 0 : take(job.place_combs);
  const int column = take(pass.columns.target);
  if (job.along_rows) comb = take(job.place_combs);
  if (!job.channels_last) channel = take(channels);
  await_prior_kernels();
  if (index >= pass.images) return;

  const int image = index, row = job.first_place(comb);
  const int count = pass.transposed ? pass.multiplier : 1, sign = pass.transposed ? -1 : 1;
  const Strides& strides = job.source.strides;
  float sums[kTeeth] = {};
#pragma unroll 1
  for (int filter = channel * count; filter < (channel + 1) * count; ++filter) {
    const T* plane =
        job.source.plane<T>(image, pass.transposed ? filter : filter / pass.multiplier);
    const T* weights = static_cast<const T*>(job.filter.weight) + filter * job.filter_stride +
                       job.stored(0) * job.tap_stride;
#pragma unroll 1
    for (int r = 0, h; r < job.tap_phases; ++r) {
      if (!locate(pass.rows, pass.transposed, row, r, h)) continue;
#pragma unroll 1
      for (int s = 0, w; s < pass.columns.taps; ++s) {
        if (!locate(pass.columns, pass.transposed, column, s, w)) continue;
        if (w < 0 || w >= pass.columns.source) continue;
        add_products<T>(
            {plane + w * strides.column, strides.row, h, job.source_step, pass.rows.source},
            {weights + sign * s * job.column_taps * job.tap_stride,
             sign * job.row_taps * job.tap_stride, r, job.tap_step, pass.rows.taps},
            sums);
      }
    }
  }

  const auto down = [&](const Image& tensor) {
    return Sequence<T>(tensor.plane<T>(image, channel) + column * tensor.strides.column,
                       tensor.strides.row, row, job.place_step, tensor.data ? pass.rows.target : 0);
  };
  const auto store = [&](void* data) {
    Sequence<T> places = down({data, job.out.strides});
#pragma unroll
    for (int j = 0; j < kTeeth; ++j, places.at += places.stride, places.index += places.step) {
      if (places.has_more()) *const_cast<T*>(places.at) = sums[j];
    }
  };
  const T* bias = static_cast<const T*>(job.filter.bias);
  const float offset = bias ? static_cast<float>(bias[channel]) : 0.0f;
  Sequence<T> residual = down(job.partner);
#pragma unroll
  for (float& sum : sums) sum += offset + static_cast<float>(residual.take());
  if (job.filter.kept) store(job.filter.kept);
  with_activation(job.filter.activation, [&]<Activation kKind>() {
#pragma unroll
    for (float& sum : sums) sum = activate<kKind, T>(sum);
  });
  store(job.out.data);
}

// A block has one comb of taps, of a filter for each lane or of one filter.
template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    correlate_kernel(const __grid_constant__ Job job, unsigned groups) {
  const Pass& pass = job.pass;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const unsigned combs = job.tap_combs * pass.columns.taps;
  const unsigned comb = blockIdx.x % combs / pass.columns.taps, s = blockIdx.x % pass.columns.taps;
  const unsigned group = blockIdx.x / combs % groups, part = blockIdx.x / combs / groups;
  const int r = comb % job.tap_phases + comb / job.tap_phases * kTeeth * job.tap_step;
  const int filter = job.channels_last ? group * kWarpSize + lane : group;
  const int members = job.channels_last ? kWarps : kThreads, channel = filter / pass.multiplier;
  const bool exists = filter < pass.filters, sums_bias = comb == 0 && s == 0;
  const unsigned items = exists ? pass.images * job.place_combs * pass.columns.target : 0;
  const Strides &strides = job.source.strides, &others = job.partner.strides;
  await_prior_kernels();

  float sums[kTeeth] = {}, bias = 0;
#pragma unroll 1
  for (unsigned item = part * members + (job.channels_last ? warp : threadIdx.x); item < items;
       item += job.gradients.parts * members) {
    const unsigned line = item / pass.columns.target, image = line / job.place_combs;
    const int column = item - line * pass.columns.target;
    const int row = job.first_place(line - image * job.place_combs);
    const int end = min(row + job.places * job.place_step, pass.rows.target);
    int h, w;
    locate(pass.rows, false, row, r, h), locate(pass.columns, false, column, s, w);
    bias +=
        add_products<T>({job.source.plane<T>(image, channel) + w * strides.column, strides.row, h,
                         job.source_step, w >= 0 && w < pass.columns.source ? pass.rows.source : 0},
                        {job.partner.plane<T>(image, filter) + column * others.column, others.row,
                         row, job.place_step, end},
                        sums);
  }

  const auto store = [&](int tap, float value) {
    value = across_warps<kWarps>(value);
    if (!job.channels_last) value = warp_sum(value);
    if (exists && warp == 0 && (job.channels_last || lane == 0))
      job.partials(part, filter)[tap] = value;
  };
#pragma unroll
  for (int j = 0; j < kTeeth; ++j) {
    const int tap = r + j * job.tap_step;
    if (tap < pass.rows.taps) store(tap * job.row_taps + s * job.column_taps, sums[j]);
  }
  if (sums_bias) store(job.taps(), bias);
}

}  // namespace

void general(const Context& context, const Tiled<Combs>& params) {
  const Job job(params);
  const Pass& pass = job.pass;
  dispatch_float(pass.dtype, [&]<class T>() {
    if (job.work() == kCorrelate) {
      const unsigned groups = ceil_div(pass.filters, job.channels_last ? kWarpSize : 1);
      const int64_t blocks =
          int64_t{groups} * job.gradients.parts * job.tap_combs * pass.columns.taps;
      launch<correlate_kernel<T>>(context, {blocks, kThreads}, job, groups);
    } else {
      const int channels = pass.transposed ? pass.filters / pass.multiplier : pass.filters;
      const int64_t combs = int64_t{pass.images} * job.place_combs * pass.columns.target;
      launch<filter_kernel<T>>(context, {ceil_div(combs * channels, kThreads), kThreads}, job,
                               channels);
    }
  });
  finish_gradients(context, params.task);
}

}  // namespace hpc::conv::depthwise
