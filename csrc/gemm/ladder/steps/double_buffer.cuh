// The next tiles are on their way while these are multiplied. They go to a second buffer, which
// also saves one of the two barriers.
#pragma once

#include "gemm/ladder/steps/tiled.cuh"

namespace hpc::ladder {

template <class TileA, class TileB = TileA>
struct Buffers {
  TileA a[2];
  TileB b[2];
};

// The loop of this step and all later ones. Calls `multiply(a_tile, b_tile)` for every kDepth of K,
// and `settle()` for every kSettledRun.
template <int kDepth, class CopyA, class CopyB, class Tiles, class Multiply, class Settle>
__device__ __forceinline__ void double_buffered(int depth, CopyA a, CopyB b, Tiles& tiles,
                                                Multiply multiply, Settle settle) {
  a.load(0);
  b.load(0);
  for (int k = 0, turn = 0; k < depth; k += kDepth, turn ^= 1) {
    a.store(tiles.a[turn]);
    b.store(tiles.b[turn]);
    __syncthreads();
    if (k + kDepth < depth) {
      a.load(k + kDepth);
      b.load(k + kDepth);
    }
    multiply(tiles.a[turn], tiles.b[turn]);
    if ((k + kDepth) % kSettledRun == 0) settle();
  }
}

template <class T>
struct DoubleBuffer : Tiled<T> {
  using Shared = Buffers<Square>;

  static __device__ void run(const Share<T>& share, Shared& shared) {
    SquareSum<T> sum;
    double_buffered<kSide>(
        share.depth(), SquareCopy<T>(share.a), SquareCopy<T>(share.b), shared,
        [&](const Square& a, const Square& b) { sum.add(a, b); }, [&] { sum.settle(); });
    sum.write(share);
  }
};

}  // namespace hpc::ladder
