// The tensor cores' own instructions, `ldmatrix` and `mma.sync`, on plain registers. A warp holds
// 4 x 4 fragments of sums, which halves the loads from shared memory for each product.
#pragma once

#include "gemm/ladder/half_tile.cuh"
#include "gemm/ladder/steps/double_buffer.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::ladder {

template <class T>
struct Mma {
  // An fp32 sum takes two registers, so there a warp has half as many.
  static constexpr int kDown = 4, kAcross = sizeof(T) == 4 ? 2 : 4;
  static constexpr int kRows = 128, kColumns = 2 * kAcross * kFragment, kDepth = kTileDepth<T>;
  static constexpr int kThreads = 4 * kWarpSize;
  using TileA = HalfTile<T, kRows>;
  using TileB = HalfTile<T, kColumns>;

  union Shared {
    Buffers<TileA, TileB> tiles;
    SumTile<kRows, kColumns> sums;
  };

  // Each lane names one line of the four 8 x 8 quarters. `mma.sync` wants those of the left factor
  // rows first, and those of the right factor K first.
  template <bool kIsLeft, class Tile>
  static __device__ sm80::Fragment load(const Tile& tile, bool k_major, int plane, int row, int k) {
    const int lane = threadIdx.x % kWarpSize, first = lane / 8 % 2 * 8, second = lane / 16 * 8;
    const int own =
        Tile::offset(row + (kIsLeft ? first : second), kIsLeft ? second : first, k_major) +
        lane % 8 * Tile::stride(k_major);
    const uint32_t line =
        __cvta_generic_to_shared(tile.planes[plane] + own + Tile::offset(0, k, k_major));
    return k_major ? sm80::load_matrices<false>(line) : sm80::load_matrices<true>(line);
  }

  static __device__ void run(const Share<T>& share, Shared& shared) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int row = warp % 2 * kDown * kFragment, column = warp / 2 * kAcross * kFragment;
    const bool k_major_a = share.a.is_k_major(), k_major_b = share.b.is_k_major();
    // An instruction makes 16 x 8 sums, four in each lane.
    float settled[kDown * kAcross * 2][4] = {}, recent[kDown * kAcross * 2][4] = {};
    const auto multiply = [&](const TileA& a, const TileB& b) {
#pragma unroll
      for (int k = 0; k < kDepth; k += kFragment) {
        sm80::Fragment left[kPlanes<T>][kDown], right[kPlanes<T>][kAcross];
        for_grid<kPlanes<T>, kAcross>([&](int plane, int j) {
          right[plane][j] = load<false>(b, k_major_b, plane, column + j * kFragment, k);
        });
        for_grid<kDown, kPlanes<T>>([&](int i, int plane) {
          left[plane][i] = load<true>(a, k_major_a, plane, row + i * kFragment, k);
        });
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          for_plane_pairs<T>([&](int p, int q) {
            for_grid<kAcross, 2>([&](int j, int half) {
              const uint32_t* words = right[q][j].words + 2 * half;
              sm80::multiply_add<Half<T>>(recent[(i * kAcross + j) * 2 + half], left[p][i],
                                          words[0], words[1]);
            });
          });
        }
      }
    };
    const auto settle_all = [&] {
      for_grid<kDown * kAcross * 2, 4>(
          [&](int i, int e) { settle<T>(settled[i][e], recent[i][e]); });
    };
    double_buffered<kDepth>(share.depth(), PackCopy<T, kRows, kThreads>(share.a),
                            PackCopy<T, kColumns, kThreads>(share.b), shared.tiles, multiply,
                            settle_all);
    // A lane's four are two neighbours, and the two that lie 8 rows below them.
    shared.sums.template write<kThreads>(share, [&] {
      for_grid<kDown * kAcross * 2, 4>([&](int i, int e) {
        const int down = i / (2 * kAcross) * kFragment + e / 2 * 8 + lane / 4;
        const int across = i % (2 * kAcross) * 8 + lane % 4 * 2 + e % 2;
        shared.sums.values[row + down][column + across] =
            sum_of_planes<T>(settled[i][e], recent[i][e]);
      });
    });
  }
};

}  // namespace hpc::ladder
