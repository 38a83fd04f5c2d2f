// The two ways in which a block's threads share its tile. Either gives a thread a sequence of
// aligned packs, in which each position (slot) keeps to one channel.
#pragma once

#include "channel_norm/tile.cuh"
#include "device/math.cuh"
#include "device/pack.cuh"

namespace hpc::channel_norm {

// Where a pack starts, in bytes, and a bit for each of its elements that belongs to this thread.
struct Spot {
  int64_t offset;
  unsigned mask;
};

// What a slot sums: a column of a channel of the tile, which it shares with the other levels.
struct Place {
  int channel, column, level;
};

enum Direction { kOut = 1, kBack = -1 };

// The bits from `begin` up to `end`, of which `begin` is under kSize and `end` may be anything.
template <int kSize>
__device__ __forceinline__ unsigned mask_between(int begin, int end) {
  return ((1u << min(max(end, 0), kSize)) - 1) & (~0u << max(begin, 0));
}

// A thread keeps to one pack of columns and goes down the runs: for channels that are narrow.
template <class T>
struct ColumnWalk {
  static constexpr int kSize = kPackSize<T>, kSlots = kSize, kBytes = sizeof(T);
  int steps;
  int level;  // Which of the `depth` threads on its columns this is.
  int first_column, width, fold, run_columns;
  Spot first;
  int64_t stride;

  __device__ __forceinline__ ColumnWalk(const Norm& norm, const Grid& grid, const Tile& tile) {
    const Tiling& tiling = norm.tiling;
    width = norm.view.width;
    fold = tiling.fold;
    run_columns = tile.channels * width;
    level = thread_quotient(threadIdx.x, tiling.lanes);
    const int run = (tile.part * tiling.depth + level) * fold, leap = grid.leap * fold;
    const int64_t start = tile.start_of(norm.view, run, 0);
    // The planner makes `stride` whole packs, so all of a thread's runs are equally misaligned.
    stride = leap * grid.run_stride * kBytes;
    first_column = (threadIdx.x - level * tiling.lanes) * kSize - int(start & (kSize - 1));
    first = {(start + first_column) * kBytes,
             mask_between<kSize>(-first_column, run_columns * fold - first_column)};
    if (level >= tiling.depth) first.mask = 0;
    steps = first.mask ? (unsigned(norm.view.runs) - run + leap - 1) / leap : 0;
  }

  using Cursor = int64_t;
  __device__ __forceinline__ Cursor seek(int step) const { return first.offset + step * stride; }
  __device__ __forceinline__ Spot spot(Cursor cursor) const { return {cursor, first.mask}; }
  __device__ __forceinline__ bool exists(Cursor) const { return true; }

  template <Direction kDirection>
  __device__ __forceinline__ void move(Cursor& cursor) const {
    cursor += kDirection * stride;
  }

  __device__ __forceinline__ bool owns(int slot) const { return first.mask >> slot & 1; }

  // A slot that the thread does not own gets some valid place.
  __device__ __forceinline__ Place place(int slot) const {
    const unsigned folded = owns(slot) ? first_column + slot : 0;
    const unsigned run = fold == 1 ? 0 : thread_quotient(folded, run_columns);
    const unsigned column = folded - run * run_columns;
    return {int(width == 1 ? column : thread_quotient(column, width)), int(column),
            int(level * fold + run)};
  }

  __device__ __forceinline__ int columns_of_a_channel() const { return width; }
};

// A thread keeps to one channel, and goes along its runs one after another: for wide channels.
// With kRagged the width is not whole packs, so a run shares its end packs with its neighbours.
template <class T, bool kRagged>
struct RunWalk {
  static constexpr int kSize = kPackSize<T>, kSlots = 1, kBytes = sizeof(T);
  int steps;
  int level;  // Which of the `depth` threads on its channel this is.
  int own_channel;
  bool active;
  int first_pack;
  int64_t start;
  const Grid& grid;

  __device__ __forceinline__ RunWalk(const Norm& norm, const Grid& grid, const Tile& tile)
      : grid(grid) {
    const Tiling& tiling = norm.tiling;
    own_channel = thread_quotient(threadIdx.x, tiling.depth);
    level = threadIdx.x - own_channel * tiling.depth;
    active = own_channel < tile.channels;
    first_pack = tile.part * tiling.depth + level;
    start = tile.start_of(norm.view, 0, own_channel);
    const unsigned packs = norm.view.runs * grid.run_packs;
    steps = active ? (packs - first_pack + grid.leap - 1) / grid.leap : 0;
  }

  struct Cursor {
    int64_t offset;  // In bytes: `pack` packs after the start of a run.
    int pack;
  };

  __device__ __forceinline__ Cursor seek(int step) const {
    const unsigned index = first_pack + step * grid.leap, run = index / grid.run_packs;
    const int pack = index - run * grid.run_packs;
    return {(start + run * grid.run_stride + int64_t{pack} * kSize) * kBytes, pack};
  }

  __device__ __forceinline__ Spot spot(const Cursor& cursor) const {
    if constexpr (!kRagged) return {cursor.offset, (1u << kSize) - 1};
    const int phase = unsigned(cursor.offset) / kBytes % kSize;
    const int end = min(grid.run_packs - cursor.pack, 3) * kSize - grid.run_slack + phase;
    return {cursor.offset & -(kSize * kBytes),
            mask_between<kSize>(cursor.pack == 0 ? phase : 0, end)};
  }

  // A run that starts near a pack's boundary needs one pack fewer than the others.
  __device__ __forceinline__ bool exists(const Cursor& cursor) const {
    if constexpr (!kRagged) return true;
    const int phase = unsigned(cursor.offset) / kBytes % kSize;
    return cursor.pack + 1 < grid.run_packs || kSize + phase > grid.run_slack;
  }

  template <Direction kDirection>
  __device__ __forceinline__ void move(Cursor& cursor) const {
    cursor.offset += kDirection * grid.leap_bytes;
    cursor.pack += kDirection * grid.leap_packs;
    if (unsigned(cursor.pack) >= unsigned(grid.run_packs)) {
      cursor.offset += kDirection * grid.gap_bytes;
      cursor.pack -= kDirection * grid.run_packs;
    }
  }

  __device__ __forceinline__ bool owns(int) const { return active; }
  __device__ __forceinline__ Place place(int) const {
    return {active ? own_channel : 0, own_channel, level};
  }
  __device__ __forceinline__ int columns_of_a_channel() const { return 1; }
};

// Calls `body.operator()<T, Walk>()`.
template <class Body>
void dispatch_walk(const Norm& norm, Body&& body) {
  dispatch_float(norm.dtype, [&]<class T>() {
    if (norm.tiling.by_columns) return body.template operator()<T, ColumnWalk<T>>();
    if (norm.view.width % kPackSize<T>) return body.template operator()<T, RunWalk<T, true>>();
    body.template operator()<T, RunWalk<T, false>>();
  });
}

// Rounds and writes the elements of a pack that belong to the thread.
template <class T>
__device__ __forceinline__ void store(void* tensor, const Spot& spot,
                                      const float (&values)[kPackSize<T>]) {
  T* address = reinterpret_cast<T*>(static_cast<char*>(tensor) + spot.offset);
  if (spot.mask == (1u << kPackSize<T>)-1) {
    // The compiler would cut a plain store into words, to share them with the other branch.
    const auto pack = Pack<T>::from([&](int i) { return values[i]; });
    __stwb(reinterpret_cast<uint4*>(address), bits_as<uint4>(pack));
  } else {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      if (spot.mask >> i & 1) address[i] = static_cast<T>(values[i]);
    }
  }
}

}  // namespace hpc::channel_norm
