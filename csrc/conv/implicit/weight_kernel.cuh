// The weight's gradient: a tile's rows are filters, its columns run through the taps and, within
// each, the channels, and its depth is a range of y's pixels.
#pragma once

#include <cutlass/fast_math.h>

#include "conv/implicit/implicit.h"
#include "conv/implicit/output.cuh"
#include "conv/implicit/share.cuh"
#include "tile/sm80/ring.cuh"

namespace hpc::conv::portable {

template <class S>
struct WeightJob {
  WeightParams params;
  int pixels, group_filters, columns;
  cutlass::FastDivmod column_tiles, row_tiles, groups, channels, kernel_w, out_height, out_width;
  int cluster_shift;

  explicit WeightJob(const WeightParams& given) : params(given) {
    const Geometry& g = params.plan.geometry;
    pixels = g.batch * g.out_height * g.out_width;
    group_filters = g.filters / g.groups;
    columns = g.kernel_h * g.kernel_w * params.plan.channels;
    column_tiles = ceil_div(columns, S::kColumns);
    row_tiles = ceil_div(group_filters, S::kRows);
    groups = g.groups, channels = params.plan.channels, kernel_w = g.kernel_w;
    out_height = g.out_height, out_width = g.out_width;
    cluster_shift = std::countr_zero<unsigned>(params.plan.choice.cluster);
  }

  int64_t blocks() const {
    return int64_t{params.plan.sum.parts} * groups * row_tiles * column_tiles << cluster_shift;
  }

  int depth() const { return params.plan.block_steps * S::kDepth; }
};

// One block's work. Blocks that run together share their pixels.
template <class S>
struct WeightTask {
  using E = typename S::Element;
  const WeightJob<S>& job;
  int row, column, group, part, first_pixel, steps;

  __device__ __forceinline__ explicit WeightTask(const WeightJob<S>& given) : job(given) {
    const int rest = job.column_tiles.divmod(column, blockIdx.x >> job.cluster_shift);
    part = job.groups.divmod(group, job.row_tiles.divmod(row, rest));
    row *= S::kRows, column *= S::kColumns;
    const int range = (part << job.cluster_shift) + (blockIdx.x & ((1 << job.cluster_shift) - 1));
    const int all = ceil_div<unsigned>(job.pixels, S::kDepth), share = job.params.plan.block_steps;
    const int first = min(range * share, all);
    first_pixel = first * S::kDepth, steps = min(share, all - first);
  }

  __device__ __forceinline__ bool y(int line, int pixel, const E*& address) const {
    const int filters = job.params.plan.filters;
    const E* first = static_cast<const E*>(job.params.y) + (group * filters + row + line);
    address = moved(first, pixel, job.groups * filters * sizeof(E));
    return (row + line < filters) & (pixel < job.pixels);
  }

  // What a column reads for y's first pixel.
  struct Tap {
    const E* channel;
    unsigned h, w;
  };

  __device__ __forceinline__ Tap tap(int line) const {
    constexpr unsigned kFarOutside = 1u << 31;
    const Geometry& g = job.params.plan.geometry;
    int channel, s;
    const int r = job.kernel_w.divmod(s, job.channels.divmod(channel, column + line));
    return {static_cast<const E*>(job.params.x) + (group * job.channels + channel),
            r < g.kernel_h ? r * g.dilation_h - g.pad_h : kFarOutside,
            static_cast<unsigned>(s * g.dilation_w - g.pad_w)};
  }

  __device__ __forceinline__ bool x(const Tap& at, int pixel, const E*& address) const {
    const Geometry& g = job.params.plan.geometry;
    int p, q;
    const unsigned image = job.out_height.divmod(p, job.out_width.divmod(q, pixel));
    const unsigned h = p * g.stride_h + at.h, w = q * g.stride_w + at.w;
    address = moved(at.channel, (image * g.height + h) * g.width + w,
                    job.groups * job.channels * sizeof(E));
    return (pixel < job.pixels) & (h < g.height) & (w < g.width);
  }

  __device__ __forceinline__ int64_t row_offset(int line) const {
    if (row + line >= job.group_filters) return kNoRow;
    return ((int64_t{part} * job.groups + group) * job.group_filters + row + line) * job.columns +
           column;
  }

  __device__ __forceinline__ float exact_sum(int y_line, int x_line) const {
    const Tap at = tap(x_line);
    double sum = 0;
#pragma unroll 1
    for (int pixel = first_pixel; pixel < first_pixel + steps * S::kDepth && !isnan(sum); ++pixel) {
      const E *grad, *value;
      if (y(y_line, pixel, grad) && x(at, pixel, value)) {
        sum += double{static_cast<float>(*grad)} * static_cast<float>(*value);
      }
    }
    return sum;
  }
};

// Each line of both factors is a pixel.
template <class S, int kRows>
struct PixelWalk : Share<S, kRows, false> {
  const WeightTask<S>& task;
  int pixel;

  __device__ __forceinline__ explicit PixelWalk(const WeightTask<S>& given)
      : task(given), pixel(task.first_pixel + this->line()) {}

  __device__ __forceinline__ int pixel_of(int pass) const {
    return pixel + pass * this->kPassLines;
  }
  __device__ __forceinline__ void advance() { pixel += S::kDepth; }
};

template <class S>
struct GradientWalk : PixelWalk<S, S::kRows> {
  using PixelWalk<S, S::kRows>::PixelWalk;

  __device__ __forceinline__ bool source(int pass, const typename S::Element*& address) const {
    return this->task.y(this->element(), this->pixel_of(pass), address);
  }
};

template <class S>
struct InputWalk : PixelWalk<S, S::kColumns> {
  typename WeightTask<S>::Tap tap;

  __device__ __forceinline__ explicit InputWalk(const WeightTask<S>& task)
      : PixelWalk<S, S::kColumns>(task), tap(task.tap(this->element())) {}

  __device__ __forceinline__ bool source(int pass, const typename S::Element*& address) const {
    return this->task.x(tap, this->pixel_of(pass), address);
  }
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kCut.blocks)
    weight_kernel(const __grid_constant__ WeightJob<S> job, int inbox_offset) {
  using E = typename S::Element;
  extern __shared__ __align__(128) char implicit_memory[];
  __shared__ typename TileOutput<S>::Tables tables;
  const WeightParams& params = job.params;
  const sm80::Inbox<S> inbox(implicit_memory + inbox_offset, params.plan.choice.cluster);
  const WeightTask<S> task(job);
  if (threadIdx.x < S::kRows) tables.rows[threadIdx.x] = task.row_offset(threadIdx.x);

  sm80::Ring<S, Gatherer<GradientWalk<S>>, Gatherer<InputWalk<S>>> ring(
      task.steps, {GradientWalk<S>(task)}, {InputWalk<S>(task)}, implicit_memory);
  inbox.await_other_blocks();
  ring.start();
  sm80::WarpProduct<S> product;
  ring.finish(product);

  const TileOutput<S> output(implicit_memory, tables);
  output.stage(product, [&](int row, int column) { return task.exact_sum(row, column); });
  const Target target{params.partials ? params.partials : params.out, 1, job.columns - task.column,
                      true};
  if constexpr (sizeof(E) == 2) {
    if (!params.partials) return output.template store<E, false>(target, {}, inbox);
  }
  output.template store<float, false>(target, {}, inbox);
}

}  // namespace hpc::conv::portable
