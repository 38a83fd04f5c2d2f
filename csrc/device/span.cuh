// The run of consecutive elements that one warp reads and writes, as packs in its registers.
#pragma once

#include "device/pack.cuh"
#include "device/unaligned.cuh"
#include "device/walk.cuh"

namespace hpc {

template <class T, int kSize, int kCount = 1>
struct Packs {
  Pack<T, kSize> packs[kCount];
};

// Each lane holds kPacks packs of kSize elements. A tensor whose packs are not whole in memory
// moves element by element, neighbouring lanes on neighbouring elements so that the accesses still
// coalesce, and is regrouped in the warp's own piece of shared memory.
template <int kSize, int kPacks>
class Span {
 public:
  static constexpr int kRound = kWarpSize * kSize;
  static constexpr int kLength = kRound * kPacks;

  __device__ __forceinline__ Span(int64_t first, int64_t count, void* staging)
      : first_(first),
        length_(min(count - first, int64_t{kLength})),
        lane_(threadIdx.x % kWarpSize),
        staging_(staging) {}

  // The flat index at which this lane's pack starts.
  __device__ __forceinline__ int64_t index(int pack) const { return first_ + place(pack); }

  template <class T>
  __device__ __forceinline__ Packs<T, kSize, kPacks> read(const void* data,
                                                          const Walk& walk) const {
    Packs<T, kSize, kPacks> result;
    if (walk.access == Access::kScattered) {
      gather<BitsOf<T>>(data, walk);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) result.packs[i] = Pack<T, kSize>::load(staged<T>(i));
      __syncwarp();
      return result;
    }
    int64_t offsets[kPacks];
    offsets_from<kRound>(walk, index(0), offsets);
    if (walk.access == Access::kPacked && length_ == kLength) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        result.packs[i] = Pack<T, kSize>::load(at_offset<T>(data, offsets[i]));
      }
      return result;
    }
    return read_runs<T>(data, walk, offsets);
  }

  template <class T>
  __device__ __forceinline__ void write(void* data, const Walk& walk,
                                        const Packs<T, kSize, kPacks>& values) const {
    if (walk.access == Access::kPacked && length_ == kLength) {
      int64_t offsets[kPacks];
      offsets_from<kRound>(walk, index(0), offsets);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) values.packs[i].store(at_offset<T>(data, offsets[i]));
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) values.packs[i].store(staged<T>(i));
    scatter<BitsOf<T>>(data, walk);
  }

 private:
  template <class T>
  struct Elements {
    BitsOf<T> values[kSize];
  };

  __device__ __forceinline__ int place(int pack) const { return pack * kRound + lane_ * kSize; }

  template <class T>
  __device__ __forceinline__ T* staged(int pack) const {
    return static_cast<T*>(staging_) + place(pack);
  }

  template <class T>
  __device__ __forceinline__ Packs<T, kSize, kPacks> read_runs(
      const void* data, const Walk& walk, const int64_t (&firsts)[kPacks]) const {
    int64_t lasts[kPacks];
    offsets_from<kRound>(walk, index(0) + kSize - 1, lasts);
    bool unbroken[kPacks];
    UnalignedPack<T, kSize> dense[kPacks];
    BitsOf<T> repeated[kPacks] = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      unbroken[i] = place(i) + kSize <= length_ &&
                    lasts[i] - firsts[i] == (kSize - 1) * walk.step &&
                    (walk.step == sizeof(T) || walk.step == 0);
      if (unbroken[i] && walk.step) dense[i].load(at_offset<T>(data, firsts[i]));
      if (unbroken[i] && !walk.step) repeated[i] = *at_offset<BitsOf<T>>(data, firsts[i]);
    }
    Packs<T, kSize, kPacks> result;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Elements<T> elements;
      if (!unbroken[i]) {
        const int in_first_run = walk.wrap_count ? until_wrap(walk.wraps[0], index(i)) : kSize;
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          const int64_t offset =
              j < in_first_run ? firsts[i] + j * walk.step : lasts[i] - (kSize - 1 - j) * walk.step;
          elements.values[j] = place(i) + j < length_ ? *at_offset<BitsOf<T>>(data, offset) : 0;
        }
        result.packs[i] = bits_as<Pack<T, kSize>>(elements);
      } else if (walk.step) {
        result.packs[i] = dense[i].get();
      } else {
#pragma unroll
        for (int j = 0; j < kSize; ++j) elements.values[j] = repeated[i];
        result.packs[i] = bits_as<Pack<T, kSize>>(elements);
      }
    }
    return result;
  }

  template <class Bits>
  __device__ __forceinline__ void gather(const void* data, const Walk& walk) const {
#pragma unroll 1
    for (int start = lane_; start < kLength; start += kRound) {
      int64_t offsets[kSize];
      offsets_from<kWarpSize>(walk, first_ + start, offsets);
      Bits values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = i * kWarpSize < length_ - start ? *at_offset<Bits>(data, offsets[i]) : 0;
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        static_cast<Bits*>(staging_)[start + i * kWarpSize] = values[i];
      }
    }
    __syncwarp();
  }

  template <class Bits>
  __device__ __forceinline__ void scatter(void* data, const Walk& walk) const {
    __syncwarp();
#pragma unroll 1
    for (int start = lane_; start < length_; start += kRound) {
      int64_t offsets[kSize];
      offsets_from<kWarpSize>(walk, first_ + start, offsets);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const Bits value = static_cast<const Bits*>(staging_)[start + i * kWarpSize];
        if (i * kWarpSize < length_ - start) *at_offset<Bits>(data, offsets[i]) = value;
      }
    }
    __syncwarp();
  }

  int64_t first_;
  int length_;
  int lane_;
  void* staging_;
};

}  // namespace hpc
