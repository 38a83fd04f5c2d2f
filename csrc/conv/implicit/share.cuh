// The packs of a factor's tile that one thread copies: the same pack of several lines.
#pragma once

#include "tile/sm80/layout.cuh"
#include "tile/sm80/shape.cuh"

namespace hpc::conv::portable {

template <class S, int kRows, bool kKMajor>
struct Share {
  using E = typename S::Element;
  using Layout = sm80::TileLayout<E, kRows, S::kDepth, kKMajor>;
  static constexpr int kPassLines = S::kThreads / Layout::kLinePacks;
  static constexpr int kPasses = (kKMajor ? kRows : S::kDepth) / kPassLines;
  static_assert(kPasses >= 1 && kPassLines % Layout::kPeriod == 0);

  static __device__ __forceinline__ int line(int pass = 0) {
    return threadIdx.x / Layout::kLinePacks + pass * kPassLines;
  }
  static __device__ __forceinline__ int element() { return pack() * kPackSize<E>; }
  static __device__ __forceinline__ uint32_t target(int pass) {
    return Layout::offset(line(), pack()) + pass * S::kThreads * sm80::kPackBytes;
  }

 private:
  static __device__ __forceinline__ int pack() { return threadIdx.x % Layout::kLinePacks; }
};

// A ring's loader, from a walk that has `source(pass, address)`, which returns whether that pack
// exists, and `advance()`.
template <class Walk>
struct Gatherer {
  using Layout = typename Walk::Layout;
  Walk walk;

  __device__ __forceinline__ void load_first(uint32_t tile, bool wanted) {
    load_next(tile, wanted);
  }

  __device__ __forceinline__ void load_next(uint32_t tile, bool wanted, int share = 0,
                                            int shares = 1) {
#pragma unroll
    for (int pass = 0; pass < Walk::kPasses; ++pass) {
      if (pass * shares / Walk::kPasses != share) continue;
      const typename Walk::E* address;
      const bool exists = walk.source(pass, address);
      sm80::copy_pack(tile + Walk::target(pass), address, exists, wanted);
    }
    if (share == shares - 1) walk.advance();
  }
};

// In one instruction.
template <class E>
__device__ __forceinline__ const E* moved(const E* address, unsigned count, unsigned bytes) {
  return reinterpret_cast<const E*>(reinterpret_cast<const char*>(address) +
                                    uint64_t{count} * bytes);
}

}  // namespace hpc::conv::portable
