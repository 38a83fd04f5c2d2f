// The tensor cores' own instructions, `ldmatrix` and `mma.sync`, on plain registers. A warp holds
// 4 x 4 fragments of sums, which halves the loads from shared memory for each product.
#pragma once

#include "gemm/ladder/half_tile.cuh"
#include "gemm/ladder/steps/double_buffer.cuh"

namespace hpc::ladder {

template <class T>
struct Mma {
  // An fp32 sum takes two registers, so there a warp has half as many.
  static constexpr int kDown = 4, kAcross = sizeof(T) == 4 ? 2 : 4;
  static constexpr int kRows = 128, kColumns = kRows, kDepth = kTileDepth<T>;
  static constexpr int kThreads = kRows * kColumns / (kDown * kAcross * 8);
  using Tile = HalfTile<T, kRows>;

  union Shared {
    Buffers<Tile> tiles;
    SumTile<kRows, kColumns> sums;
  };

  // Four 8 x 8 quarters, down and then along K. Each lane gives the address of one line of them.
  static __device__ uint4 load(const Tile& tile, int plane, int row, int k, bool k_major) {
    const int lane = threadIdx.x % kWarpSize;
    const int offset = Tile::offset(row + lane / 8 % 2 * 8, k + lane / 16 * 8, k_major) +
                       lane % 8 * Tile::stride(k_major);
    const unsigned address = __cvta_generic_to_shared(tile.planes[plane] + offset);
    uint4 r;
    if (k_major) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                   : "r"(address));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                   : "r"(address));
    }
    return r;
  }

  static __device__ void mma(float* d, uint4 a, uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<T, fp16>) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    } else {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    }
  }

  static __device__ void run(const Share<T>& share, Shared& shared) {
    using Copy = PackCopy<T, kRows, kThreads>;
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int row = warp % 2 * kDown * kFragment, column = warp / 2 * kAcross * kFragment;
    float settled[kDown][kAcross * 8] = {}, recent[kDown][kAcross * 8] = {};
    const auto multiply = [&](const Tile& a, const Tile& b) {
      for_grid<kDepth / kFragment, 1>([&](int step, int) {
        uint4 left[kPlanes<T>], right[kPlanes<T>][kAcross];
        for_grid<kPlanes<T>, kAcross>([&](int plane, int j) {
          right[plane][j] =
              load(b, plane, column + j * kFragment, step * kFragment, share.b.is_k_major());
        });
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
#pragma unroll
          for (int plane = 0; plane < kPlanes<T>; ++plane) {
            left[plane] =
                load(a, plane, row + i * kFragment, step * kFragment, share.a.is_k_major());
          }
          for_plane_pairs<T>([&](int p, int q) {
#pragma unroll
            for (int j = 0; j < kAcross; ++j) {
              mma(&recent[i][8 * j], left[p], right[q][j].x, right[q][j].z);
              mma(&recent[i][8 * j + 4], left[p], right[q][j].y, right[q][j].w);
            }
          });
        }
      });
      for_grid<kDown, kAcross * 8>([&](int i, int e) { settle<T>(settled[i][e], recent[i][e]); });
    };
    double_buffered<kDepth>(share.depth(), Copy(share.a), Copy(share.b), shared.tiles, multiply);
    // Of each 16 x 8 sums, a lane holds two neighbours, and the two that lie 8 rows below them.
    shared.sums.template write<kThreads>(share, [&] {
      for_grid<kDown, kAcross * 8>([&](int i, int e) {
        const int down = i * kFragment + e / 2 % 2 * 8 + lane / 4;
        const int across = e / 4 * 8 + lane % 4 * 2 + e % 2;
        shared.sums.values[row + down][column + across] =
            sum_of_planes<T>(settled[i][e], recent[i][e]);
      });
    });
  }
};

}  // namespace hpc::ladder
