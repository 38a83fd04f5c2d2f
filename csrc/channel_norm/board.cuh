// A block's shared memory: what its threads tell each other about the tile's channels and groups.
#pragma once

#include "channel_norm/sums.cuh"
#include "channel_norm/walk.cuh"

namespace hpc::channel_norm {

// Like a pass's `Group`, an odd number of words, so that neighbours fall in different banks.
struct Channel {
  float weight, bias;
  int group;
};

struct Statistics {
  float mean, variance, inverse_deviation;

  static __device__ __forceinline__ Statistics of(float mean, float variance, float eps) {
    return {mean, variance, __frsqrt_rn(variance + eps)};
  }
};

// Permutes each 32 items, so that threads a power of two apart use different banks too.
template <class Item>
struct Swizzled {
  Item* items;

  __device__ __forceinline__ Item& operator[](int index) const {
    return items[index ^ ((index >> 5 ^ index >> 10) & 31)];
  }
};

// `shared_bytes` in hpc_ops/channel_norm/tiling.py adds up the same arrays. A `Group` has
// `statistics`, and two more words for its pass.
template <class Sum, class Group, class Walk>
class Board {
 public:
  Swizzled<Channel> channels;
  Swizzled<Group> groups;

  __device__ __forceinline__ Board(const Norm& norm, const Tile& tile) : norm_(norm), tile_(tile) {
    extern __shared__ __align__(128) char shared[];
    const int count = ceil_div(norm.tiling.channels, kWarpSize) * kWarpSize;
    channels.items = reinterpret_cast<Channel*>(shared);
    groups.items = reinterpret_cast<Group*>(channels.items + count);
    totals_ = reinterpret_cast<Sum*>(groups.items + count);
    cells_.items = totals_ + count;
  }

  // Where the ring starts. A launch that sums nothing has no cells.
  __device__ __forceinline__ void* end(Stages stages) const {
    return cells_.items + (stages.measures ? Walk::kSlots * blockDim.x : 0);
  }

  // The last threads take the groups, so that their loads overlap those of `load_channels`.
  template <class Body>
  __device__ __forceinline__ void for_each_group(Body body) const {
    for (int i = blockDim.x - 1 - threadIdx.x; i < tile_.groups; i += blockDim.x) body(i);
  }

  __device__ __forceinline__ void load_channels() const {
    for (int i = threadIdx.x; i < tile_.channels; i += blockDim.x) {
      const unsigned channel = tile_.first_channel + i;
      channels[i] = {read(norm_.weight, channel, 1.0f), read(norm_.bias, channel),
                     int(channel / norm_.view.group) - tile_.first_group};
    }
  }

  // Merges `sum_of(slot)` of all threads into a total for each channel. `to_workspace` also leaves
  // the totals there, for another kernel.
  template <class SumOf>
  __device__ __forceinline__ void merge_channels(const Walk& walk, bool to_workspace,
                                                 SumOf sum_of) const {
    const int levels = norm_.tiling.depth * norm_.tiling.fold;
    const int cells = walk.columns_of_a_channel() * levels;
#pragma unroll
    for (int slot = 0; slot < Walk::kSlots; ++slot) {
      const Place place = walk.place(slot);
      if (walk.owns(slot)) cells_[place.column * levels + place.level] = sum_of(slot);
    }
    __syncthreads();
    merge_sets(
        tile_.channels, cells,
        [&](int channel, int cell) { return cells_[channel * cells + cell]; },
        [&](int channel, const Sum& total) {
          totals_[channel] = total;
          if (!to_workspace) return;
          static_cast<Sum*>(norm_.workspace)[partial_index(norm_, tile_.sample, tile_.part,
                                                           tile_.first_channel + channel)] = total;
        });
  }

  // In a fused launch the tile's parts are a cluster. Their totals can be read from here until
  // `stop_reading`, and a block must `await_readers` before it exits.
  __device__ __forceinline__ void share_totals() const {
    if (norm_.tiling.parts == 1) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
  }

  // Calls `done(set, total)` for each `size` channels, with `weigh(channel, sum)` over all parts.
  template <class Weigh, class Done>
  __device__ __forceinline__ void merge_parts(int size, Weigh weigh, Done done) const {
    const int parts = norm_.tiling.parts, log_parts = __ffs(parts) - 1;
    const auto load = [&](int set, int cell) {
      const int channel = set * size + (cell >> log_parts);
      const Sum* total = totals_ + channel;
#if __CUDA_ARCH__ >= 900
      if (parts > 1) {
        total = static_cast<const Sum*>(__cluster_map_shared_rank(total, cell & (parts - 1)));
      }
#endif
      return weigh(channel, *total);
    };
    merge_sets(thread_quotient(tile_.channels, size), size * parts, load, done);
  }

  __device__ __forceinline__ void stop_reading() const {
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (norm_.tiling.parts > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  __device__ __forceinline__ void await_readers() const {
#if __CUDA_ARCH__ >= 900
    if (norm_.tiling.parts > 1) __cluster_barrier_wait();
#endif
  }

 private:
  const Norm& norm_;
  const Tile& tile_;
  Sum* totals_;
  Swizzled<Sum> cells_;
};

// The affine map of each of a thread's slots. Both passes use it, so they agree on ReLU's zeros.
template <class Walk>
struct Affine {
  float mean[Walk::kSlots], scale[Walk::kSlots], bias[Walk::kSlots];

  template <class Sum, class Group>
  __device__ __forceinline__ Affine(const Board<Sum, Group, Walk>& board, const Walk& walk) {
#pragma unroll
    for (int slot = 0; slot < Walk::kSlots; ++slot) {
      const Channel channel = board.channels[walk.place(slot).channel];
      const Statistics& group = board.groups[channel.group].statistics;
      mean[slot] = group.mean;
      scale[slot] = group.inverse_deviation * channel.weight;
      bias[slot] = channel.bias;
    }
  }

  // These take the index of an element in its pack.
  __device__ __forceinline__ float centered(int i, float x) const {
    return x - mean[i % Walk::kSlots];
  }

  template <class T>
  __device__ __forceinline__ void apply(float (&values)[Walk::kSize], const Pack<T>& x,
                                        const Pack<T>& residual, bool has_residual) const {
#pragma unroll
    for (int i = 0; i < Walk::kSize; ++i) {
      values[i] = fmaf(centered(i, x[i]), scale[i % Walk::kSlots], bias[i % Walk::kSlots]);
    }
    if (!has_residual) return;
#pragma unroll
    for (int i = 0; i < Walk::kSize; ++i) values[i] += residual[i];
  }
};

}  // namespace hpc::channel_norm
