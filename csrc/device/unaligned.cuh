// A pack at any address, from the aligned accesses that cover it.
#pragma once

#include "device/pack.cuh"

namespace hpc {

// Loading and shifting are apart, so that several packs can be on their way before any is needed.
// Every access holds at least one byte of the pack, so it cannot leave the allocation.
template <class T, int kSize>
class UnalignedPack {
 public:
  UnalignedPack() = default;

  // From two aligned packs that have been read already.
  __device__ __forceinline__ UnalignedPack(Pack<uint32_t, 4> first, Pack<uint32_t, 4> second,
                                           unsigned skipped_bytes)
      : chunks_{first, second}, skipped_(skipped_bytes) {
    static_assert(sizeof(Pack<T, kSize>) == 16);
  }

  // Only the first `count` elements need exist. The others come out as anything.
  __device__ __forceinline__ void load(const T* address, int count = kSize) {
    skipped_ = reinterpret_cast<uintptr_t>(address) % kChunkBytes;
    const auto* aligned = reinterpret_cast<const uint32_t*>(address - skipped_ / sizeof(T));
#pragma unroll
    for (int i = 0; i <= kChunks; ++i) {
      if (i == 0 || skipped_ + count * sizeof(T) > i * kChunkBytes) {
        chunks_[i] = Chunk::load(aligned + i * kChunkWords);
      }
    }
  }

  // Touches only the accesses that hold the first `count` elements, which may be none or more than
  // all. The pack's other elements are then arbitrary.
  __device__ __forceinline__ void load_first(const T* address, int count) {
    skipped_ = reinterpret_cast<uintptr_t>(address) % kChunkBytes;
    const auto* aligned = reinterpret_cast<const uint32_t*>(address - skipped_ / sizeof(T));
    const int bytes = count > 0 ? skipped_ + min(count, kSize) * sizeof(T) : 0;
#pragma unroll
    for (int i = 0; i <= kChunks; ++i) {
      if (i * kChunkBytes < bytes) chunks_[i] = Chunk::load(aligned + i * kChunkWords);
    }
  }

  __device__ __forceinline__ Pack<T, kSize> get() const {
    auto all = bits_as<Words<kWords + kChunkWords>>(chunks_);
#pragma unroll
    for (int step = kChunkWords / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kWords + kChunkWords / 2; ++i) {
        if (i < kWords + step)
          all.words[i] = skipped_ & step * 4 ? all.words[i + step] : all.words[i];
      }
    }
    Words<kWords> own;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      own.words[i] = sizeof(T) == 4 ? all.words[i]
                                    : __funnelshift_r(all.words[i], all.words[i + 1], skipped_ * 8);
    }
    return bits_as<Pack<T, kSize>>(own);
  }

 private:
  static constexpr int kChunkBytes = alignof(Pack<T, kSize>), kChunkWords = kChunkBytes / 4;
  static constexpr int kWords = sizeof(Pack<T, kSize>) / 4, kChunks = kWords / kChunkWords;
  using Chunk = Pack<uint32_t, kChunkWords>;

  template <int kCount>
  struct Words {
    uint32_t words[kCount];
  };

  Chunk chunks_[kChunks + 1] = {};
  unsigned skipped_ = 0;
};

}  // namespace hpc
