// A factor's tile in shared memory. Its lines run as they do in global memory, and each line's
// packs are permuted, so that the same pack of eight lines covers all banks.
#pragma once

#include <algorithm>

#include "tile/sm80/instructions.cuh"

namespace hpc::sm80 {

template <class E, int kRows_, int kDepth, bool kKMajor_>
struct TileLayout {
  static constexpr int kRows = kRows_;
  static constexpr bool kKMajor = kKMajor_;
  static constexpr int kLinePacks = (kKMajor ? kDepth : kRows) / kPackSize<E>;
  static constexpr int kLineBytes = kLinePacks * kPackBytes;
  // Without ldmatrix, fp32 is read across its lines: two packs of four lines at a time.
  static constexpr bool kInPairs = sizeof(E) == 4 && !kKMajor;
  // The lines after which the permutation repeats.
  static constexpr int kPeriod = kInPairs ? 4 : 8;

  // In bytes.
  static __device__ __forceinline__ uint32_t offset(unsigned line, unsigned pack) {
    constexpr unsigned kRun = std::max(kLinePacks, 8) >> kInPairs;
    constexpr unsigned kMask = (kLinePacks - 1) & (7 - kInPairs);
    const unsigned index = line * kLinePacks + pack;
    return (index ^ (index / kRun & kMask)) * kPackBytes;
  }
};

}  // namespace hpc::sm80
