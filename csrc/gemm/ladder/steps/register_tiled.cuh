// A thread holds 8 x 8 sums in registers, so 16 values from shared memory feed 64 products.
#pragma once

#include "gemm/ladder/large_tile.cuh"
#include "gemm/ladder/steps/double_buffer.cuh"

namespace hpc::ladder {

template <class T>
struct RegisterTiled {
  static constexpr int kRows = 128, kColumns = kRows, kThreads = 256, kDepth = kTileDepth<T>;
  static constexpr int kOwn = 8, kAcross = kColumns / kOwn;

  struct alignas(16) Tile {
    float values[kDepth][kRows + 4];

    __device__ void put(int row, int k, bool k_major, const Pack<T>& pack) {
      if (k_major) {
        for (int j = 0; j < kPackSize<T>; ++j) values[k + j][row] = pack[j];
      } else {
        for (int j = 0; j < kPackSize<T>; j += 4) {
          Pack<float>::from([&](int i) { return pack[j + i]; }).store(&values[k][row + j]);
        }
      }
    }
  };

  union Shared {
    Buffers<Tile> tiles;
    SumTile<kRows, kColumns> sums;
  };

  // A thread's rows, or columns, are two runs of four: a 16-byte load each, free of bank conflicts.
  static __device__ int own(unsigned thread, int i) {
    return i / 4 * (kRows / 2) + thread * 4 + i % 4;
  }

  static __device__ void run(const Share<T>& share, Shared& shared) {
    using Copy = PackCopy<T, kRows, kThreads>;
    const unsigned down = threadIdx.x / kAcross, across = threadIdx.x % kAcross;
    float settled[kOwn][kOwn] = {}, recent[kOwn][kOwn] = {};
    const auto multiply = [&](const Tile& a, const Tile& b) {
#pragma unroll 8
      for (int k = 0; k < kDepth; ++k) {
        for_grid<kOwn, kOwn>([&](int i, int j) {
          recent[i][j] += a.values[k][own(down, i)] * b.values[k][own(across, j)];
        });
      }
    };
    const auto settle_all = [&] {
      for_grid<kOwn, kOwn>([&](int i, int j) { settle<T>(settled[i][j], recent[i][j]); });
    };
    double_buffered<kDepth>(share.depth(), Copy(share.a), Copy(share.b), shared.tiles, multiply,
                            settle_all);
    shared.sums.template write<kThreads>(share, [&] {
      for_grid<kOwn, kOwn>([&](int i, int j) {
        shared.sums.values[own(down, i)][own(across, j)] = settled[i][j] + recent[i][j];
      });
    });
  }
};

}  // namespace hpc::ladder
