// Short filters along contiguous rows of any length and alignment. The packs of a row are cut where
// the target's are aligned, and the source is shifted to them in registers.
#include "conv/depthwise/packs.cuh"
#include "conv/depthwise/warp.cuh"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/unaligned.cuh"

namespace hpc::conv::depthwise {
namespace {

constexpr int kWarps = 4;

// kCount elements of a row from any column on, and zeros where the row has none.
template <class T, int kCount>
struct Stretch {
  static constexpr int kSize = kPackSize<T>, kPacks = ceil_div(kCount, kSize);
  Pack<uint32_t, 4> packs[kPacks + 1];
  int skipped, column;

  __device__ __forceinline__ void load(const T* row, int first, int length) {
    column = first;
    skipped = reinterpret_cast<uintptr_t>(row + first) % 16 / sizeof(T);
#pragma unroll
    for (int i = 0; i <= kPacks; ++i) {
      const int at = first - skipped + i * kSize;
      packs[i] = {};
      if (at > -kSize && at < min(length, first + kCount) && length > 0) {
        packs[i] = Pack<uint32_t, 4>::load(reinterpret_cast<const uint32_t*>(row + at));
      }
    }
  }

  __device__ __forceinline__ void get(int length, float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Pack<T> pack =
          UnalignedPack<T, kSize>(packs[i], packs[i + 1], skipped * sizeof(T)).get();
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (i * kSize + j < kCount) values[i * kSize + j] = pack[j];
      }
    }
    if (column >= 0 && column + kCount <= length) return;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (static_cast<unsigned>(column + j) >= static_cast<unsigned>(length)) values[j] = 0;
    }
  }
};

template <class T, int kTaps, bool kFilters, bool kCorrelates>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    lines_kernel(const __grid_constant__ Task task, const Lines tiling) {
  constexpr int kSize = kPackSize<T>, kSpan = kSize + kTaps - 1;
  const Window& window = task.pass.columns;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize, channel = warp / tiling.parts;
  const int part = warp - channel * tiling.parts, first = part * tiling.part_packs;
  const int end = min(first + tiling.part_packs, task.pass.images * tiling.row_packs);
  const bool has_partner = kCorrelates || task.partner.data;
  await_prior_kernels();
  if (channel >= task.pass.filters) return;

  int image = static_cast<unsigned>(first + lane) / tiling.row_packs;
  int pack = first + lane - image * tiling.row_packs;
  const int image_step = thread_quotient(kWarpSize, tiling.row_packs);
  Stretch<T, kSpan> next;
  Stretch<T, kSize> next_partner;
  T* next_row;
  const auto fetch = [&](bool exists) {
    next_row = (kFilters ? task.out : task.partner).template plane<T>(image, channel);
    const int column = pack * kSize - reinterpret_cast<uintptr_t>(next_row) % 16 / sizeof(T);
    next.load(task.source.plane<T>(image, channel), column - window.padding,
              exists ? window.source : 0);
    if (has_partner) {
      next_partner.load(task.partner.plane<T>(image, channel), column, exists ? window.target : 0);
    }
  };
  fetch(first + lane < end);

  float weights[kTaps] = {}, bias = 0, sums[kTaps + 1] = {};
  if constexpr (kFilters) {
    const T* stored = static_cast<const T*>(task.filter.weight) + channel * window.taps;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap < window.taps) weights[tap] = stored[task.stored(tap)];
    }
    if (task.filter.bias) bias = static_cast<const T*>(task.filter.bias)[channel];
  }

#pragma unroll 1
  for (int index = first + lane; index < end; index += kWarpSize) {
    float source[kSpan], partner[kSize] = {}, results[kSize];
    next.get(window.source, source);
    if (has_partner) next_partner.get(window.target, partner);
    const int column = next.column + window.padding;
    T* const target = next_row + column;
    const bool is_last = pack == tiling.row_packs - 1;
    image += image_step, pack += kWarpSize - image_step * tiling.row_packs;
    if (pack >= tiling.row_packs) pack -= tiling.row_packs, ++image;
    fetch(index + kWarpSize < end);

#pragma unroll
    for (int j = 0; j < kSize; ++j) results[j] = kCorrelates ? 0.0f : bias + partner[j];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap >= window.taps) break;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (kFilters) results[j] = fmaf(source[j + tap], weights[tap], results[j]);
        if (kCorrelates) sums[tap] = fmaf(source[j + tap], partner[j], sums[tap]);
      }
    }
    if constexpr (kCorrelates) {
      // With both gradients the source is the incoming one, whose stretches overlap.
#pragma unroll
      for (int j = 0; j < (kFilters ? kSpan : kSize); ++j) {
        if (j < kSize || is_last) sums[kTaps] += kFilters ? source[j] : partner[j % kSize];
      }
    }
    if constexpr (kFilters) {
      store_finished<!kCorrelates>(task, Pack<T>::from([&](int j) { return results[j]; }), target,
                                   -column, window.target - column);
    }
  }
  if constexpr (kCorrelates) {
#pragma unroll
    for (int tap = 0; tap <= kTaps; ++tap) {
      const float total = warp_sum(sums[tap]);
      if (lane == 0 && (tap < window.taps || tap == kTaps)) {
        task.partials(part, channel)[min(tap, window.taps)] = total;
      }
    }
  }
}

}  // namespace

void filter_lines(const Context& context, const Tiled<Lines>& params) {
  const Task& task = params.task;
  const int64_t warps = int64_t{task.pass.filters} * params.tiling.parts;
  const LaunchShape shape{ceil_div(warps, kWarps), kWarps * kWarpSize};
  dispatch_float(task.pass.dtype, [&]<class T>() {
    dispatch_value<4, 9>(task.pass.columns.taps <= 4 ? 4 : 9, [&]<int kTaps>() {
      dispatch_value<kFilter, kCorrelate, kBoth>(task.work(), [&]<Work kWork>() {
        launch<lines_kernel<T, kTaps, kWork != kCorrelate, kWork != kFilter>>(context, shape, task,
                                                                              params.tiling);
      });
    });
  });
  finish_gradients(context, task);
}

}  // namespace hpc::conv::depthwise
