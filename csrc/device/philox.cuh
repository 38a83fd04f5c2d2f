// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits as a pure function of a
// counter, so that any thread can make any part of the stream, and make it again in backward.
#pragma once

#include <cstdint>

#include "core/philox_key.h"

namespace hpc {

template <int kCount>
struct RandomWords {
  uint32_t words[kCount];
};

class Philox {
 public:
  __host__ __device__ Philox(uint64_t seed, uint64_t call) : seed_(seed), call_(call) {}

  // The counter is (call, index), which is torch's (offset / 4, subsequence).
  template <int kRounds = 10>
  __host__ __device__ __forceinline__ RandomWords<4> block(uint64_t index) const {
    uint32_t a = low(call_), b = high(call_), c = low(index), d = high(index);
#pragma unroll
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint2 first = product(0xD2511F53u, a), second = product(0xCD9E8D57u, c);
      a = second.y ^ b ^ (low(seed_) + round * 0x9E3779B9u);
      b = second.x;
      c = first.y ^ d ^ (high(seed_) + round * 0xBB67AE85u);
      d = first.x;
    }
    return {a, b, c, d};
  }

  // One word for each element from `first` on, which is a multiple of kCount.
  template <int kCount>
  __device__ __forceinline__ RandomWords<kCount> words(uint64_t first) const {
    static_assert(kCount == 4 || kCount == 8);
    RandomWords<kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const RandomWords<4> four = block(first / 4 | i / 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) result.words[i + j] = four.words[j];
    }
    return result;
  }

 private:
  static __host__ __device__ uint32_t low(uint64_t value) { return value; }
  static __host__ __device__ uint32_t high(uint64_t value) { return value >> 32; }

  // The low word, then the high one. Written in C++, each product costs the device a needless sum.
  static __host__ __device__ __forceinline__ uint2 product(uint32_t a, uint32_t b) {
    uint64_t wide = uint64_t{a} * b;
#ifdef __CUDA_ARCH__
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(wide) : "r"(b), "r"(a));
#endif
    return {low(wide), high(wide)};
  }

  uint64_t seed_;
  uint64_t call_;
};

// A call's stream, as a kernel argument. It is the same whether or not the key was drawn.
class RandomStream {
 public:
  RandomStream(const PhiloxKey& key)
      : drawn_(key.drawn), given_(as_drawn(key, 0), as_drawn(key, 1)) {}

  // May read global memory, so it comes after await_prior_kernels().
  __device__ __forceinline__ Philox open() const {
    return drawn_ ? Philox(drawn_[0], drawn_[1]) : given_;
  }

 private:
  // What torch.randint(2**62) gives this element.
  static uint64_t as_drawn(const PhiloxKey& key, int element) {
    const auto [words] = Philox(key.seed, key.offset / 4).block(element);
    return (uint64_t{words[0]} << 32 | words[1]) % (uint64_t{1} << 62);
  }

  const int64_t* drawn_;
  Philox given_;
};

// In (0, 1], and finest near 0, where a logarithm needs it.
__device__ __forceinline__ float unit_interval(uint32_t word) {
  return fmaf(static_cast<float>(word), 0x1p-32f, 0x1p-33f);
}

}  // namespace hpc
