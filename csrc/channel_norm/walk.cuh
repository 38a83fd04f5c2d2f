// The two ways in which a block's threads share its tile. Either gives a thread a sequence of
// aligned packs, in which each position (slot) keeps to one channel.
#pragma once

#include "channel_norm/tile.cuh"
#include "device/pack.cuh"

namespace hpc::channel_norm {

// Where a pack starts, and a bit for each of its elements that belongs to this thread.
struct Spot {
  int64_t offset;
  unsigned mask;
};

// For a pack that starts `first` elements into a span of `length`; `first` may be negative.
template <int kSize>
__device__ __forceinline__ unsigned mask_within(int64_t first, int64_t length) {
  const int begin = first < 0 ? -first : 0;
  const int end = max(min(length - first, int64_t{kSize}), int64_t{0});
  return ((1u << end) - 1) >> begin << begin;
}

// A thread keeps to one pack of columns and goes down the runs: for channels that are narrow.
template <class T>
struct ColumnWalk {
  static constexpr int kSize = kPackSize<T>, kSlots = kSize;
  int steps;
  int level;  // Which of the `depth` threads on its columns this is.
  int first_column, width;
  Spot first;
  int64_t stride;

  __device__ __forceinline__ ColumnWalk(const Norm& norm, const Grid&, const Tile& tile) {
    const View& view = norm.view;
    const Tiling& tiling = norm.tiling;
    width = view.width;
    level = threadIdx.x / tiling.lanes;
    const int run = tile.part * tiling.depth + level, leap = tiling.parts * tiling.depth;
    const int64_t start = tile.start_of(view, run, 0);
    // The planner makes `stride` whole packs, so all of a thread's runs are equally misaligned.
    stride = int64_t{leap} * view.channels * width;
    first_column = (threadIdx.x - level * tiling.lanes) * kSize - int(start & (kSize - 1));
    first = {start + first_column, mask_within<kSize>(first_column, tile.channels * width)};
    if (level >= tiling.depth) first.mask = 0;
    steps = first.mask ? (view.runs - run + leap - 1) / leap : 0;
  }

  __device__ __forceinline__ Spot at(int step) const {
    return {first.offset + step * stride, first.mask};
  }

  __device__ __forceinline__ bool owns(int slot) const { return first.mask >> slot & 1; }

  // Within the tile. A slot that the thread does not own gets some valid channel.
  __device__ __forceinline__ int channel(int slot) const {
    const unsigned column = owns(slot) ? first_column + slot : 0;
    return width == 1 ? column : column / width;
  }

  __device__ __forceinline__ int column(int slot) const { return first_column + slot; }
  __device__ __forceinline__ int columns_of_a_channel() const { return width; }
};

// A thread keeps to one channel, and goes along its runs one after another: for wide channels.
template <class T>
struct RunWalk {
  static constexpr int kSize = kPackSize<T>, kSlots = 1;
  int steps;
  int level;  // Which of the `depth` threads on its channel this is.
  int own_channel;
  bool active;
  int first_pack, leap;
  int64_t start;
  const View& view;
  const Grid& grid;

  __device__ __forceinline__ RunWalk(const Norm& norm, const Grid& grid, const Tile& tile)
      : view(norm.view), grid(grid) {
    const Tiling& tiling = norm.tiling;
    own_channel = threadIdx.x / tiling.depth;
    level = threadIdx.x - own_channel * tiling.depth;
    active = own_channel < tile.channels;
    first_pack = tile.part * tiling.depth + level;
    leap = tiling.parts * tiling.depth;
    start = tile.start_of(view, 0, own_channel);
    steps = active ? (unsigned(view.runs) * grid.run_packs.value - first_pack + leap - 1) / leap : 0;
  }

  __device__ __forceinline__ Spot at(int step) const {
    const unsigned pack = first_pack + step * leap, run = grid.run_packs.divide(pack);
    const int64_t run_start = start + run * grid.run_stride;
    const int64_t first =
        int64_t{pack - run * grid.run_packs.value} * kSize - (run_start & (kSize - 1));
    return {run_start + first, mask_within<kSize>(first, view.width)};
  }

  __device__ __forceinline__ bool owns(int) const { return active; }
  __device__ __forceinline__ int channel(int) const { return active ? own_channel : 0; }
  __device__ __forceinline__ int column(int) const { return own_channel; }
  __device__ __forceinline__ int columns_of_a_channel() const { return 1; }
};

// Calls `body.operator()<T, Walk>()`.
template <class Body>
void dispatch_walk(const Norm& norm, Body&& body) {
  dispatch_float(norm.dtype, [&]<class T>() {
    if (norm.tiling.by_columns) return body.template operator()<T, ColumnWalk<T>>();
    body.template operator()<T, RunWalk<T>>();
  });
}

// Rounds and writes the elements of a pack that belong to the thread.
template <class T>
__device__ __forceinline__ void store(void* tensor, const Spot& spot,
                                      const float (&values)[kPackSize<T>]) {
  T* address = static_cast<T*>(tensor) + spot.offset;
  if (spot.mask == (1u << kPackSize<T>)-1) {
    Pack<T>::from([&](int i) { return values[i]; }).store(address);
  } else {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      if (spot.mask >> i & 1) address[i] = static_cast<T>(values[i]);
    }
  }
}

}  // namespace hpc::channel_norm
