// Radix selection of the k greatest among the keys that a block holds in registers.
#pragma once

#include <cstdint>

#include "device/pack.cuh"

namespace hpc {

__device__ __forceinline__ uint32_t warp_inclusive_sum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t lower = __shfl_up_sync(kFullWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += lower;
  }
  return value;
}

// Lives in shared memory. Every thread of the block calls each method.
class BlockSelect {
 public:
  // Once, with a barrier before the first selection.
  __device__ __forceinline__ void prepare() {
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) histogram_[bin] = 0;
  }

  // Keys are ordered by thread, then by item; among equals the earlier wins. Calls
  // take(slot, item) for each of this thread's winners, where slots 0 to k - 1 keep that order.
  // Only the leading `key_bits` count, and threads that are not `active` have no keys.
  template <int kItems, class Take>
  __device__ __forceinline__ void select(const uint32_t (&keys)[kItems], bool active, int k,
                                         int key_bits, Take take) {
    const Boundary boundary = find_boundary(keys, active, k, key_bits);
    uint32_t above = 0, reaching = 0;
    if (active) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        above += keys[item] > boundary.highest;
        reaching += keys[item] >= boundary.lowest;
      }
    }
    // A block holds fewer than 2^16 keys, so one scan serves both counts.
    const uint32_t before = exclusive_sum(above | (reaching - above) << 16);
    if (reaching == 0) return;
    int places = boundary.places - static_cast<int>(before >> 16);
    int slot = (before & 0xffff) + boundary.places - max(places, 0);
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (keys[item] < boundary.lowest) continue;
      if (keys[item] > boundary.highest || places-- > 0) take(slot++, item);
    }
  }

 private:
  static constexpr int kDigitBits = 8;
  static constexpr int kBins = 1 << kDigitBits;

  // All keys above this range win, and the first `places` of those inside it.
  struct Boundary {
    uint32_t lowest;
    uint32_t highest;
    int places;
  };

  struct alignas(16) Digit {
    uint32_t value;
    int places;
    int contenders;
  };

  template <int kItems>
  __device__ __forceinline__ Boundary find_boundary(const uint32_t (&keys)[kItems], bool active,
                                                    int places, int key_bits) {
    uint32_t lowest = 0;
    for (int shift = 32 - kDigitBits;; shift -= kDigitBits) {
      if (active) {
#pragma unroll
        for (int item = 0; item < kItems; ++item) {
          // Keys below the range wrap round, so they too land beyond the bins.
          const uint32_t bin = (keys[item] - lowest) >> shift;
          if (bin < kBins) atomicAdd(&histogram_[bin], 1u);
        }
      }
      __syncthreads();
      if (threadIdx.x < kWarpSize) find_digit(places);
      __syncthreads();
      const Digit digit = digit_;
      lowest += digit.value << shift;
      places = digit.places;
      if (digit.contenders == places || shift + key_bits <= 32) {
        return {lowest, lowest + ((1u << shift) - 1), places};
      }
    }
  }

  // One warp finds the bin in which the places run out, and clears the histogram.
  __device__ __forceinline__ void find_digit(int places) {
    constexpr int kOwn = kBins / kWarpSize;
    using Counts = Pack<uint32_t, kOwn>;
    const int first = kBins - kOwn * (threadIdx.x + 1);
    const Counts counts = Counts::load(histogram_ + first);
    Counts{}.store(histogram_ + first);
    int total = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) total += counts.words[i];
    places -= warp_inclusive_sum(total) - total;
    Digit digit{};
    const bool found = places > 0 && places <= total;
#pragma unroll
    for (int i = kOwn - 1; i >= 0; --i) {
      const int count = counts.words[i];
      if (places > 0) digit = {static_cast<uint32_t>(first + i), places, count};
      places -= count;
    }
    if (found) digit_ = digit;
  }

  __device__ __forceinline__ uint32_t exclusive_sum(uint32_t own) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const uint32_t inclusive = warp_inclusive_sum(own);
    if (lane == kWarpSize - 1) warp_totals_[warp] = inclusive;
    __syncthreads();
    return __reduce_add_sync(kFullWarp, lane < warp ? warp_totals_[lane] : 0) + inclusive - own;
  }

  alignas(16) uint32_t histogram_[kBins];
  uint32_t warp_totals_[kWarpSize];
  Digit digit_;
};

}  // namespace hpc
