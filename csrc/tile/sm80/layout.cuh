// A factor's tile in shared memory. Its lines run as they do in global memory, and each line's
// packs are permuted, so that the same pack of eight lines covers all banks.
#pragma once

#include <bit>

#include "tile/sm80/instructions.cuh"

namespace hpc::sm80 {

template <class E, int kRows, int kDepth>
class TileLayout {
 public:
  __device__ __forceinline__ explicit TileLayout(bool k_major) : k_major_(k_major) {}

  __device__ __forceinline__ int line_shift() const { return k_major_ ? kDepthShift : kRowShift; }
  __device__ __forceinline__ int line_packs() const { return 1 << line_shift(); }
  __device__ __forceinline__ int line_bytes() const { return kPackBytes << line_shift(); }

  // In bytes. The permutation repeats after eight lines.
  __device__ __forceinline__ uint32_t offset(int line, int pack) const {
    // Without ldmatrix, fp32 is read across its lines: two packs of four lines at a time.
    const bool in_pairs = sizeof(E) == 4 && !k_major_;
    const int index = (line << line_shift()) + pack;
    const int turn = index >> (max(line_shift(), 3) - in_pairs);
    return (index ^ (turn & (line_packs() - 1) & (7 - in_pairs))) * kPackBytes;
  }

 private:
  static constexpr int kDepthShift = std::countr_zero(unsigned{kDepth / kPackSize<E>});
  static constexpr int kRowShift = std::countr_zero(unsigned{kRows / kPackSize<E>});

  bool k_major_;
};

}  // namespace hpc::sm80
