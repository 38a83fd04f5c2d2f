// Tensor cores, through CUDA's warp-level interface. A warp holds 2 x 2 fragments of sums.
#pragma once

#include "gemm/ladder/steps/double_buffer.cuh"
#include "gemm/ladder/wmma_load.cuh"

namespace hpc::ladder {

template <class T>
struct Wmma {
  // fp32 takes more registers. With smaller blocks, one still multiplies while another splits.
  static constexpr int kRows = sizeof(T) == 4 ? 64 : 128, kColumns = 64, kThreads = 2 * kRows;
  static constexpr int kDepth = kTileDepth<T>;
  using TileA = HalfTile<T, kRows>;
  using TileB = HalfTile<T, kColumns>;
  using Sum = wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float>;

  union Shared {
    Buffers<TileA, TileB> tiles;
    SumTile<kRows, kColumns> sums;
  };

  // Where the warp's fragments start.
  static __device__ int row(int i) { return (threadIdx.x / kWarpSize / 2 * 2 + i) * kFragment; }
  static __device__ int column(int j) { return (threadIdx.x / kWarpSize % 2 * 2 + j) * kFragment; }

  // The major order is part of a fragment's type.
  template <bool kKMajorA, bool kKMajorB>
  static __device__ void multiply(Sum (&sums)[2][2], const TileA& a, const TileB& b) {
#pragma unroll
    for (int k = 0; k < kDepth; k += kFragment) {
      decltype(load_fragment<wmma::matrix_a, kKMajorA>(a, 0, 0, 0)) left[kPlanes<T>][2];
      decltype(load_fragment<wmma::matrix_b, kKMajorB>(b, 0, 0, 0)) right[kPlanes<T>][2];
      for_grid<kPlanes<T>, 2>([&](int plane, int i) {
        left[plane][i] = load_fragment<wmma::matrix_a, kKMajorA>(a, plane, row(i), k);
        right[plane][i] = load_fragment<wmma::matrix_b, kKMajorB>(b, plane, column(i), k);
      });
      for_plane_pairs<T>([&](int p, int q) {
        for_grid<2, 2>(
            [&](int i, int j) { wmma::mma_sync(sums[i][j], left[p][i], right[q][j], sums[i][j]); });
      });
    }
  }

  static __device__ void run(const Share<T>& share, Shared& shared) {
    Sum settled[2][2] = {}, recent[2][2] = {};
    const auto for_each_sum = [&](auto visit) {
      for_grid<4, Sum::num_elements>(
          [&](int i, int e) { visit(settled[i / 2][i % 2].x[e], recent[i / 2][i % 2].x[e]); });
    };
    const bool k_major_a = share.a.is_k_major(), k_major_b = share.b.is_k_major();
    double_buffered<kDepth>(
        share.depth(), PackCopy<T, kRows, kThreads>(share.a),
        PackCopy<T, kColumns, kThreads>(share.b), shared.tiles,
        [&](const TileA& a, const TileB& b) {
          if (k_major_a) {
            k_major_b ? multiply<true, true>(recent, a, b) : multiply<true, false>(recent, a, b);
          } else {
            k_major_b ? multiply<false, true>(recent, a, b) : multiply<false, false>(recent, a, b);
          }
        },
        [&] { for_each_sum([](float& total, float& part) { settle<T>(total, part); }); });
    for_each_sum([](float& total, float& part) { total = sum_of_planes<T>(total, part); });
    shared.sums.template write<kThreads>(share, [&] {
      for_grid<2, 2>([&](int i, int j) {
        wmma::store_matrix_sync(&shared.sums.values[row(i)][column(j)], settled[i][j],
                                shared.sums.kStride, wmma::mem_row_major);
      });
    });
  }
};

}  // namespace hpc::ladder
