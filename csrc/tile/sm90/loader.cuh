// Loads tiles of a 16-bit operand, [rows, K] in either major order, through the copy engine.
//
// In shared memory a tile is a stack of 64 x 64 squares with the 128-byte swizzle; a line of a
// square runs along the operand's dense side. The blocks of a cluster that need the same tile each
// fetch a slice of it, and multicast that to the others.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/matrices.h"

namespace hpc::sm90 {

constexpr int kSquareSide = 64;
constexpr int kSquareBytes = kSquareSide * kBoxBytes;

// A block's part in loading a shared tile.
struct Share {
  int slice;
  uint16_t receivers;  // A mask of cluster ranks.
};

// Must be (part of) a __grid_constant__ kernel parameter.
class TileSource {
 public:
  TileSource() = default;
  TileSource(const Matrices& matrices, int batch, int rows, int depth, int tile_rows, int sharers)
      : slice_lines_((matrices.layout.row_major ? tile_rows : kSquareSide) / sharers),
        k_major_(matrices.layout.row_major),
        batched_(matrices.layout.batch_stride != 0),
        multicast_(sharers > 1) {
    map_ = tensor_map(matrices, kBoxBytes / kSquareSide, batch, rows, depth, slice_lines_);
  }

  __device__ __forceinline__ bool k_major() const { return k_major_; }

  __device__ __forceinline__ void prefetch_map() const { cute::prefetch_tma_descriptor(&map_); }

  template <int kRows>
  __device__ __forceinline__ void load(char* tile, uint64_t* barrier, int batch, int row, int k,
                                       const Share& share) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int z = batched_ ? batch : 0;
    for_each_box<kRows>(row, k, share, [&](int offset, int x, int y) {
      if (multicast_) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map_, barrier, share.receivers, kHint,
                                               tile + offset, x, y, z);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&map_, barrier, kHint, tile + offset, x, y, z);
      }
    });
  }

  // Safe before earlier kernels have finished: L2 is where their writes go too.
  template <int kRows>
  __device__ __forceinline__ void prefetch(int batch, int row, int k, const Share& share) const {
    for_each_box<kRows>(row, k, share, [&](int, int x, int y) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map_, x, y, batched_ ? batch : 0);
    });
  }

 private:
  template <int kRows, class Visit>
  __device__ __forceinline__ void for_each_box(int row, int k, const Share& share,
                                               Visit visit) const {
    const int line = share.slice * slice_lines_;
    if (k_major_) return visit(line * kBoxBytes, k, row + line);
#pragma unroll
    for (int square = 0; square < kRows / kSquareSide; ++square) {
      visit(square * kSquareBytes + line * kBoxBytes, row + square * kSquareSide, k + line);
    }
  }

  CUtensorMap map_;
  int slice_lines_;
  bool k_major_, batched_, multicast_;
};

}  // namespace hpc::sm90
