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
    pack_offsets(walk, 0, offsets);
    if (walk.access == Access::kRuns || length_ < kLength) {
      return walk.step ? read_runs<T>(data, walk, offsets) : read_repeats<T>(data, walk, offsets);
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      result.packs[i] = Pack<T, kSize>::load(at_offset<T>(data, offsets[i]));
    }
    if constexpr (kPacks == kTurnedPacks) {
      if (walk.access == Access::kTurned) turn(result, walk.turned_shift);
    }
    return result;
  }

  template <class T>
  __device__ __forceinline__ void write(void* data, const Walk& walk,
                                        const Packs<T, kSize, kPacks>& values) const {
    if (walk.access == Access::kPacked && length_ == kLength) {
      int64_t offsets[kPacks];
      pack_offsets(walk, 0, offsets);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) values.packs[i].store(at_offset<T>(data, offsets[i]));
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) values.packs[i].store(staged<T>(i));
    scatter<BitsOf<T>>(data, walk);
  }

 private:
  template <class T, class Bits>
  static __device__ __forceinline__ Pack<T, kSize> pack_of(Bits bits) {
    Elements<T, kSize> elements;
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements.values[i] = bits(i);
    return bits_as<Pack<T, kSize>>(elements);
  }

  __device__ __forceinline__ int place(int pack) const { return pack * kRound + lane_ * kSize; }

  template <class T>
  __device__ __forceinline__ T* staged(int pack) const {
    return static_cast<T*>(staging_) + place(pack);
  }

  // Where each of this lane's packs has the given element.
  __device__ __forceinline__ void pack_offsets(const Walk& walk, int element,
                                               int64_t (&offsets)[kPacks]) const {
    if (walk.spacing == kUneven) return offsets_from<kRound>(walk, index(0) + element, offsets);
    offsets[0] = offset_of(walk, index(0) + element);
#pragma unroll
    for (int i = 1; i < kPacks; ++i) offsets[i] = offsets[i - 1] + walk.spacing;
  }

  // How many of the pack's elements come before the innermost dimension wraps round.
  __device__ __forceinline__ int first_run(const Walk& walk, int pack) const {
    return walk.wrap_count ? until_wrap(walk.wraps[0], index(pack)) : kSize;
  }

  template <class T>
  __device__ __forceinline__ Packs<T, kSize, kPacks> read_runs(
      const void* data, const Walk& walk, const int64_t (&firsts)[kPacks]) const {
    int64_t lasts[kPacks];
    pack_offsets(walk, kSize - 1, lasts);
    bool unbroken[kPacks];
    UnalignedPack<T, kSize> loaded[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      unbroken[i] = place(i) + kSize <= length_ && lasts[i] - firsts[i] == (kSize - 1) * sizeof(T);
      if (unbroken[i]) loaded[i].load(at_offset<T>(data, firsts[i]));
    }
    Packs<T, kSize, kPacks> result;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (unbroken[i]) {
        result.packs[i] = loaded[i].get();
        continue;
      }
      const auto* first = at_offset<BitsOf<T>>(data, firsts[i]);
      const auto* second = at_offset<BitsOf<T>>(data, lasts[i]) - (kSize - 1);
      const int split = first_run(walk, i), left = length_ - place(i);
      result.packs[i] =
          pack_of<T>([&](int j) { return j < left ? (j < split ? first : second)[j] : 0; });
    }
    return result;
  }

  // The innermost dimension is broadcast, so each run repeats one value.
  template <class T>
  __device__ __forceinline__ Packs<T, kSize, kPacks> read_repeats(
      const void* data, const Walk& walk, const int64_t (&firsts)[kPacks]) const {
    int64_t lasts[kPacks];
    pack_offsets(walk, kSize - 1, lasts);
    Packs<T, kSize, kPacks> result;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int split = first_run(walk, i), left = min(length_ - place(i), kSize);
      const BitsOf<T> first = 0 < left ? *at_offset<BitsOf<T>>(data, firsts[i]) : 0;
      const BitsOf<T> second = split < left ? *at_offset<BitsOf<T>>(data, lasts[i]) : 0;
      result.packs[i] = pack_of<T>([&](int j) { return j < split ? first : second; });
    }
    return result;
  }

  // The span is a tile of 2^shift lines, and has been read column by column. A pack's place in its
  // line is XORed with its group of lines, which spreads the writes over the banks.
  template <class T>
  __device__ __forceinline__ void turn(Packs<T, kSize, kPacks>& tile, int shift) const {
    const unsigned width = kLength >> shift;
    const auto at = [&](unsigned index) {
      const unsigned group = (index << shift) / (kLength * kSize);
      return static_cast<BitsOf<T>*>(staging_) + (index ^ (group * kSize & (width - 1)));
    };
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto elements = bits_as<Elements<T, kSize>>(tile.packs[i]);
      BitsOf<T>* top = at(place(i) * width % kLength + (place(i) >> shift));
#pragma unroll
      for (int j = 0; j < kSize; ++j) top[j * width] = elements.values[j];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      tile.packs[i] = Pack<T, kSize>::load(reinterpret_cast<const T*>(at(place(i))));
    }
    __syncwarp();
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
