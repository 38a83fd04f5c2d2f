// The forward pass and the input's gradient: a tile's rows are pixels of the output, its columns
// are the output's channels, and its depth runs through the taps and, within each, the source's
// channels.
//
// With a stride, each tap reaches only one phase of the input: the pixels with one remainder. So
// the gradient is a small convolution for each phase, over that phase's taps, and multiplies no
// zeros.
#pragma once

#include <cutlass/fast_math.h>

#include <numeric>

#include "conv/implicit/implicit.h"
#include "conv/implicit/output.cuh"
#include "conv/implicit/share.cuh"
#include "tile/sm80/ring.cuh"

namespace hpc::conv::portable {

// A phase's taps along the height or the width.
struct Taps {
  int count, first;
  int origin;  // What the first of them reads for the phase's first pixel.
};

// The height or the width.
struct Side {
  int source_size, out_size, kernel, dilation, shift;
  int source_step, out_step;  // From one pixel of a phase to the next.
  int tap_step, reach;        // From one tap of a phase to the next: in the weight, and the source.
  cutlass::FastDivmod phases, places;

  static Side of(bool is_gradient, int x_size, int y_size, int kernel, int stride, int pad,
                 int dilation) {
    if (!is_gradient)
      return {x_size, y_size, kernel, dilation, -pad, stride, 1, 1, dilation, 1, y_size};
    const int common = std::gcd(stride, dilation);
    return {y_size,
            x_size,
            kernel,
            dilation,
            pad,
            1,
            stride,
            stride / common,
            -dilation / common,
            std::min(stride, x_size),
            ceil_div(x_size, stride)};
  }

  __device__ __forceinline__ Taps taps(int phase) const {
    if (out_step == 1) return {kernel, 0, shift};
#pragma unroll 1
    for (int first = 0; first < min(kernel, tap_step); ++first) {
      const int at = phase + shift - first * dilation;
      if (at % out_step == 0) return {ceil_div(kernel - first, tap_step), first, at / out_step};
    }
    return {0, 0, 0};
  }
};

template <class S>
struct ImageJob {
  ImageParams params;
  Side down, across;
  int pixels;                 // Of a phase, counting any that lie past the output's edge.
  int out_channels, filters;  // Of a group.
  cutlass::FastDivmod column_tiles, groups, source_channels;
  int step_taps, step_channels;  // A step's depth.
  int cluster_shift;

  explicit ImageJob(const ImageParams& given) : params(given) {
    const ImagePlan& plan = params.plan;
    const Geometry& g = plan.geometry;
    down = Side::of(plan.is_gradient, g.height, g.out_height, g.kernel_h, g.stride_h, g.pad_h,
                    g.dilation_h);
    across = Side::of(plan.is_gradient, g.width, g.out_width, g.kernel_w, g.stride_w, g.pad_w,
                      g.dilation_w);
    pixels = g.batch * down.places * across.places;
    out_channels = (plan.is_gradient ? g.channels : g.filters) / g.groups;
    filters = g.filters / g.groups;
    column_tiles = ceil_div(out_channels, S::kColumns);
    groups = g.groups;
    source_channels = plan.source_channels;
    step_taps = S::kDepth / plan.source_channels;
    step_channels = S::kDepth % plan.source_channels;
    cluster_shift = std::countr_zero<unsigned>(plan.choice.cluster);
  }

  int64_t blocks() const {
    return int64_t{ceil_div(pixels, S::kRows)} * down.phases * across.phases * groups * column_tiles
           << cluster_shift;
  }

  // The most that a block has.
  int depth() const {
    const int taps =
        ceil_div(down.kernel, down.tap_step) * ceil_div(across.kernel, across.tap_step);
    return ceil_div(taps * source_channels, S::kDepth << cluster_shift) * S::kDepth;
  }
};

// One block's work. Blocks that run together share their source pixels, and their output's sectors.
template <class S, bool kInPlace>
struct ImageTask {
  using E = typename S::Element;
  const ImageJob<S>& job;
  int row, column, group, phase_h, phase_w, first_k, steps;
  Taps taps_h, taps_w;

  __device__ __forceinline__ explicit ImageTask(const ImageJob<S>& given) : job(given) {
    int rest = job.column_tiles.divmod(column, blockIdx.x >> job.cluster_shift);
    rest = job.groups.divmod(group, rest);
    rest = job.across.phases.divmod(phase_w, rest);
    row = job.down.phases.divmod(phase_h, rest) * S::kRows;
    column *= S::kColumns;
    taps_h = job.down.taps(phase_h), taps_w = job.across.taps(phase_w);
    const int all =
        ceil_div<unsigned>(taps_h.count * taps_w.count * job.source_channels, S::kDepth);
    const int last_rank = (1 << job.cluster_shift) - 1,
              share = (all + last_rank) >> job.cluster_shift;
    const int first = min((blockIdx.x & last_rank) * share, all);
    first_k = first * S::kDepth, steps = min(share, all - first);
  }

  struct Pixel {
    int image, p, q;
  };

  __device__ __forceinline__ Pixel pixel(int line) const {
    Pixel at;
    at.image = job.down.places.divmod(at.p, job.across.places.divmod(at.q, row + line));
    return at;
  }

  // Where a row's first tap reads. The sums wrap, and are right wherever they are in the image.
  struct Window {
    unsigned h, w, index;
  };

  __device__ __forceinline__ Window window(int line) const {
    constexpr unsigned kFarOutside = 1u << 31;
    const Pixel at = pixel(line);
    const unsigned h = at.p * job.down.source_step + taps_h.origin;
    const unsigned w = at.q * job.across.source_step + taps_w.origin;
    const unsigned index = (at.image * job.down.source_size + h) * job.across.source_size + w;
    return {row + line < job.pixels ? h : kFarOutside, w, index};
  }

  // A place in the depth.
  struct Depth {
    int i, j, channel;
  };

  __device__ __forceinline__ Depth split_taps(unsigned tap, int channel) const {
    const unsigned count = max(taps_w.count, 1);
    return {static_cast<int>(tap / count), static_cast<int>(tap % count), channel};
  }

  __device__ __forceinline__ Depth depth_at(int k) const {
    int channel;
    const int tap = job.source_channels.divmod(channel, k);
    return split_taps(tap, channel);
  }

  __device__ __forceinline__ Depth step() const {
    return split_taps(job.step_taps, job.step_channels);
  }

  __device__ __forceinline__ void advance(Depth& at, const Depth& step) const {
    at = {at.i + step.i, at.j + step.j, at.channel + step.channel};
    if (at.channel >= job.source_channels) at.channel -= job.source_channels, ++at.j;
    if (at.j >= taps_w.count) at.j -= taps_w.count, ++at.i;
  }

  __device__ __forceinline__ bool source(const Window& from, const Depth& at,
                                         const E*& address) const {
    const unsigned down = at.i * job.down.reach, across = at.j * job.across.reach;
    const E* first =
        static_cast<const E*>(job.params.source) + (group * job.source_channels + at.channel);
    address = moved(first, from.index + (down * job.across.source_size + across),
                    job.groups * job.source_channels * sizeof(E));
    return (at.i < taps_h.count) & (from.h + down < job.down.source_size) &
           (from.w + across < job.across.source_size);
  }

  __device__ __forceinline__ bool weight(int line, const Depth& at, const E*& address) const {
    const unsigned r = taps_h.first + at.i * job.down.tap_step;
    const unsigned s = taps_w.first + at.j * job.across.tap_step;
    const unsigned taps = job.down.kernel * job.across.kernel, tap = r * job.across.kernel + s;
    const E* first = static_cast<const E*>(job.params.weight);
    const bool exists = (at.i < taps_h.count) & (line < job.out_channels - column);
    if constexpr (kInPlace) {
      address = moved(first + (column + line), (group * job.filters + at.channel) * taps + tap,
                      job.out_channels * sizeof(E));
      return exists & (at.channel < job.filters);
    } else {
      address = moved(first + (tap * job.source_channels + at.channel), first_channel() + line,
                      taps * job.source_channels * sizeof(E));
      return exists;
    }
  }

  __device__ __forceinline__ int first_channel() const { return group * job.out_channels + column; }
  __device__ __forceinline__ int plane() const { return job.down.out_size * job.across.out_size; }

  __device__ __forceinline__ int64_t row_offset(int line) const {
    const Pixel at = pixel(line);
    const int h = at.p * job.down.out_step + phase_h, w = at.q * job.across.out_step + phase_w;
    if (row + line >= job.pixels || h >= job.down.out_size || w >= job.across.out_size)
      return kNoRow;
    const int64_t channels = job.groups * job.out_channels, in_plane = h * job.across.out_size + w;
    return job.params.plan.is_planar ? (at.image * channels + first_channel()) * plane() + in_plane
                                     : (at.image * plane() + in_plane) * channels + first_channel();
  }

  __device__ __forceinline__ float exact_sum(int line, int weight_line) const {
    const Window from = window(line);
    double sum = 0;
#pragma unroll 1
    for (int k = first_k; k < first_k + steps * S::kDepth && !isnan(sum); ++k) {
      const E *value, *factor;
      const Depth at = depth_at(k);
      if (source(from, at, value) && weight(weight_line, at, factor)) {
        sum += double{static_cast<float>(*value)} * static_cast<float>(*factor);
      }
    }
    return sum;
  }
};

// For a factor whose lines run along the depth. A thread has the same pack in each.
template <class S, int kRows, class Task>
struct DepthWalk : Share<S, kRows, true> {
  const Task& task;
  typename Task::Depth at, step;

  __device__ __forceinline__ explicit DepthWalk(const Task& given)
      : task(given), at(task.depth_at(task.first_k + this->element())), step(task.step()) {}

  __device__ __forceinline__ void advance() { task.advance(at, step); }
};

template <class S, class Task>
struct SourceWalk : DepthWalk<S, S::kRows, Task> {
  typename Task::Window windows[SourceWalk::kPasses];

  __device__ __forceinline__ explicit SourceWalk(const Task& task) : SourceWalk::DepthWalk(task) {
#pragma unroll
    for (int pass = 0; pass < SourceWalk::kPasses; ++pass) {
      windows[pass] = task.window(this->line(pass));
    }
  }

  __device__ __forceinline__ bool source(int pass, const typename S::Element*& address) const {
    return this->task.source(windows[pass], this->at, address);
  }
};

template <class S, class Task>
struct FilterWalk : DepthWalk<S, S::kColumns, Task> {
  using DepthWalk<S, S::kColumns, Task>::DepthWalk;

  __device__ __forceinline__ bool source(int pass, const typename S::Element*& address) const {
    return this->task.weight(this->line(pass), this->at, address);
  }
};

// For a gradient that reads the weight in place. Each line is then a place in the depth.
template <class S, class Task>
struct CrossWalk : Share<S, S::kColumns, false> {
  const Task& task;
  typename Task::Depth places[CrossWalk::kPasses], step;

  __device__ __forceinline__ explicit CrossWalk(const Task& given)
      : task(given), step(task.step()) {
#pragma unroll
    for (int pass = 0; pass < CrossWalk::kPasses; ++pass) {
      places[pass] = task.depth_at(task.first_k + this->line(pass));
    }
  }

  __device__ __forceinline__ bool source(int pass, const typename S::Element*& address) const {
    return task.weight(this->element(), places[pass], address);
  }

  __device__ __forceinline__ void advance() {
#pragma unroll
    for (auto& at : places) task.advance(at, step);
  }
};

template <class S, bool kInPlace>
__global__ void __launch_bounds__(S::kThreads, S::kCut.blocks)
    image_kernel(const __grid_constant__ ImageJob<S> job, int inbox_offset) {
  using Task = ImageTask<S, kInPlace>;
  using Source = SourceWalk<S, Task>;
  using Filters = std::conditional_t<kInPlace, CrossWalk<S, Task>, FilterWalk<S, Task>>;
  using E = typename S::Element;
  static_assert(S::kThreads >= std::max(S::kRows, S::kColumns));
  extern __shared__ __align__(128) char implicit_memory[];
  __shared__ typename TileOutput<S>::Tables tables;
  const sm80::Inbox<S> inbox(implicit_memory + inbox_offset, job.params.plan.choice.cluster);
  const Task task(job);
  const Fusion& fusion = job.params.fusion;
  const int columns = job.out_channels - task.column;
  if (threadIdx.x < S::kRows) tables.rows[threadIdx.x] = task.row_offset(threadIdx.x);

  sm80::Ring<S, Gatherer<Source>, Gatherer<Filters>> ring(task.steps, {Source(task)},
                                                          {Filters(task)}, implicit_memory);
  inbox.await_other_blocks();
  ring.start();
  if (threadIdx.x < S::kColumns) {
    const E* bias = static_cast<const E*>(fusion.bias) + task.first_channel();
    reinterpret_cast<float*>(tables.bias)[threadIdx.x] =
        fusion.bias && threadIdx.x < columns ? static_cast<float>(bias[threadIdx.x]) : 0;
  }
  sm80::WarpProduct<S> product;
  ring.finish(product);

  const TileOutput<S> output(implicit_memory, tables);
  output.stage(product, [&](int row, int column) { return task.exact_sum(row, column); });
  const bool is_planar = job.params.plan.is_planar;
  const Target target{job.params.out, is_planar ? task.plane() : 1, columns,
                      !is_planar && job.out_channels % kQuad == 0};
  output.template store<E, true>(target, fusion, inbox);
}

}  // namespace hpc::conv::portable
