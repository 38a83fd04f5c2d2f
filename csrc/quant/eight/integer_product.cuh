// A warp's share of an INT8 tile, for the main loop of tile/sm80. Both factors are K-major.
#pragma once

#include "tile/sm80/mma.cuh"

namespace hpc::sm80 {

constexpr Cut half_as_deep(Cut cut) {
  cut.depth /= 2;
  return cut;
}

template <Cut kCut>
class WarpProduct<Shape<int8_t, kCut>> {
  using S = Shape<int8_t, kCut>;
  // A fragment is 32 bytes deep in any type, so it is read as that of a 16-bit tile is.
  using Half = WarpProduct<Shape<bf16, half_as_deep(kCut)>>;
  static constexpr int kDown = S::kWarpRows / kFragmentRows, kAcross = S::kWarpColumns / 8;

  template <class Layout>
  using HalfLayout = TileLayout<bf16, Layout::kRows, S::kDepth / 2, true>;

 public:
  static constexpr bool kIsSplit = false;
  static constexpr int kRounds = Half::kRounds;
  using Operands = typename Half::Operands;
  template <class LayoutA, class LayoutB>
  using Reader = typename Half::template Reader<HalfLayout<LayoutA>, HalfLayout<LayoutB>>;

  __device__ __forceinline__ void add(const Operands& operands) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int across = i / kDown, down = across % 2 ? kDown - 1 - i % kDown : i % kDown;
      const uint32_t* a = operands.a[0][down].words;
      const uint32_t* b = operands.b[0][across / 2].words + across % 2 * 2;
      uint32_t* sums = sums_[down][across];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
  }

  // Into the warp's part of the sums that `Shape` lays out.
  __device__ __forceinline__ void stage(uint32_t* parts) const {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t* first = parts + S::warp_part() * S::kPartFloats +
                      (S::warp_row() + lane / 4) * S::kLineFloats + S::warp_column() + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * kDown * kAcross; ++i) {
      const int eighth = i / kAcross, across = i % kAcross;
      const uint32_t* pair = sums_[eighth / 2][across] + eighth % 2 * 2;
      *reinterpret_cast<uint2*>(first + 8 * (eighth * S::kLineFloats + across)) = {pair[0],
                                                                                   pair[1]};
    }
  }

 private:
  uint32_t sums_[kDown][kAcross][4] = {};
};

}  // namespace hpc::sm80
