// Finds tiles among groups whose sizes only the device knows. A whole warp makes each call, with
// the same arguments in every lane, once prior kernels have finished. A walk only goes forward.
#pragma once

#include "core/rows.h"
#include "device/pack.cuh"
#include "tile/groups.h"

namespace hpc {

// Each group is cut into some slices, which are numbered through all the groups.
struct Group {
  int index, begin, end, first_slice;
};

class GroupWalk {
 public:
  __device__ GroupWalk(const Groups& groups, bool visits_tail)
      : groups_(groups), limit_(groups.count + visits_tail) {}

  // Finds the slice's group, unless it is past the last. `slices_of(begin, end)` cuts a group.
  template <class SlicesOf>
  __device__ __forceinline__ bool find(int slice, SlicesOf slices_of, Group& group) {
    const auto slices = [&](int i) {
      return index(i) < limit_ ? slices_of(bounds_[i], bounds_[i + 1]) : 0;
    };
#pragma unroll 1
    while (slice >= from_last_lane(slices_so_far_)) {
      if (limit_ - window_ <= kWindow) return false;
      window_ += kWindow;
      read_bounds();
      int own = 0;
#pragma unroll
      for (int i = 0; i < kLaneGroups; ++i) own += slices(i);
      slices_so_far_ =
          from_last_lane(slices_so_far_) + scan(own, [](int a, int b) { return a + b; });
    }
    Group own{};
    int after = slices_so_far_;
#pragma unroll
    for (int i = kLaneGroups - 1; i >= 0; --i) {
      const int first = after - slices(i);
      if (slice < after) own = {index(i), bounds_[i], bounds_[i + 1], first};
      after = first;
    }
    const int owner = __ffs(__ballot_sync(kFullWarp, slice < slices_so_far_)) - 1;
    const auto share = [&](int value) { return __shfl_sync(kFullWarp, value, owner); };
    group = {share(own.index), share(own.begin), share(own.end), share(own.first_slice)};
    return true;
  }

 private:
  static constexpr int kLaneGroups = 4, kWindow = kLaneGroups * kWarpSize;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ int index(int i) const { return window_ + lane() * kLaneGroups + i; }

  static __device__ __forceinline__ int from_last_lane(int value) {
    return __shfl_sync(kFullWarp, value, kWarpSize - 1);
  }

  template <class Combine>
  static __device__ __forceinline__ int scan(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kFullWarp, value, distance);
      if (lane() >= distance) value = combine(value, earlier);
    }
    return value;
  }

  __device__ __forceinline__ void read_bounds() {
    const int start = from_last_lane(bounds_[kLaneGroups]);
    int greatest = start;
#pragma unroll
    for (int i = 0; i < kLaneGroups; ++i) {
      const int offset = index(i) < groups_.count ? groups_.offsets[index(i)] : groups_.total;
      bounds_[i + 1] = greatest = max(greatest, min(offset, groups_.total));
    }
    const int before =
        __shfl_up_sync(kFullWarp, scan(greatest, [](int a, int b) { return max(a, b); }), 1);
    bounds_[0] = lane() ? before : start;
#pragma unroll
    for (int i = 1; i <= kLaneGroups; ++i) bounds_[i] = max(bounds_[i], bounds_[0]);
  }

  Groups groups_;
  int limit_;
  int window_ = -kWindow;             // The first of the groups that the lanes hold.
  int bounds_[kLaneGroups + 1] = {};  // Of this lane's groups.
  int slices_so_far_ = 0;             // Up to the end of this lane's groups.
};

struct GridPlace {
  int row, column;
};

// Walks a grid in bands of rows, column by column, so that a wave of tiles shares L2.
__device__ __forceinline__ GridPlace banded(unsigned index, unsigned rows, unsigned columns,
                                            unsigned band) {
  const unsigned first = index / columns / band * band, in_band = index - first * columns;
  const unsigned height = min(band, rows - first);
  return {static_cast<int>(first + in_band % height), static_cast<int>(in_band / height)};
}

// The rows [begin, end) of a group, in a tile that starts at `start`.
struct Slice {
  int group, start, begin, end;
  int column;  // Counts tiles.
};

// For groups of rows. Each is cut into the fewest slices of at most kMostRows, as even as multiples
// of kGranule can be, and each slice has `columns` tiles. Slices start at multiples of `alignment`,
// a power of two that divides kGranule.
template <int kMostRows, int kGranule = kMostRows>
__device__ __forceinline__ bool find_slice(GroupWalk& walk, unsigned tile, int columns,
                                           int alignment, Slice& slice) {
  constexpr int kBand = 2048 / kMostRows;
  const auto slices_of = [&](int begin, int end) {
    return begin < end ? ceil_div<unsigned>(end - (begin & -alignment), kMostRows) : 0;
  };
  Group group;
  if (!walk.find(tile / columns, slices_of, group)) return false;
  const int origin = group.begin & -alignment, slices = slices_of(group.begin, group.end);
  const int rows = kGranule == kMostRows
                       ? kMostRows
                       : kGranule * ceil_div<unsigned>(group.end - origin, slices * kGranule);
  const GridPlace place = banded(tile - group.first_slice * columns, slices, columns, kBand);
  const int start = origin + place.row * rows;
  slice = {group.index, start, max(start, group.begin), min(start + rows, group.end), place.column};
  return true;
}

// For groups along K, of which each has a whole output: a grid of `rows` by `columns` tiles.
__device__ __forceinline__ bool find_in_grids(GroupWalk& walk, unsigned tile, int rows, int columns,
                                              Group& group, GridPlace& place) {
  constexpr int kBand = 8;
  const unsigned tiles = rows * columns;
  place = banded(tile % tiles, rows, columns, kBand);
  return walk.find(tile / tiles, [](int, int) { return 1; }, group);
}

}  // namespace hpc
