// Loads tiles of an operand, [rows, K] in either major order, through the copy engine.
//
// In shared memory a tile is a stack of squares with the 128-byte swizzle, 64 x 64 for 16-bit
// elements; a line of a square runs along the operand's dense side. The blocks of a cluster that
// need the same tile each fetch a slice of it, and multicast that to the others.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>

#include "core/matrices.h"
#include "core/rows.h"

namespace hpc::sm90 {

constexpr int kSquareSide = 64;
constexpr int kSquareBytes = kSquareSide * kBoxBytes;

// The rows that a tile takes in shared memory, whichever its major order.
__host__ __device__ constexpr int whole_squares(int rows, int side = kSquareSide) {
  return ceil_div(rows, side) * side;
}

template <class Body>
__device__ __forceinline__ void with_flags(bool first, bool second, Body body) {
  if (first) {
    second ? body.template operator()<true, true>() : body.template operator()<true, false>();
  } else {
    second ? body.template operator()<false, true>() : body.template operator()<false, false>();
  }
}

using CacheHint = cute::TMA::CacheHintSm90;

// A block's part in loading a shared tile.
struct Share {
  int slice;
  uint16_t receivers;  // A mask of cluster ranks.
};

// Must be (part of) a __grid_constant__ kernel parameter.
template <int kElementBytes>
class BasicTileSource {
 public:
  static constexpr int kSide = kBoxBytes / kElementBytes;

  BasicTileSource() = default;
  BasicTileSource(const Matrices& matrices, int batch, int rows, int depth, int tile_rows,
                  int sharers, bool rounds_to_tf32 = false)
      : slice_lines_(matrices.layout.row_major ? slice_rows(rows, tile_rows, sharers)
                                               : kSide / sharers),
        tile_bytes_(
            (matrices.layout.row_major ? slice_lines_ * sharers : whole_squares(tile_rows, kSide)) *
            kBoxBytes),
        k_major_(matrices.layout.row_major),
        batched_(matrices.layout.batch_stride != 0),
        multicast_(sharers > 1) {
    map_ = tensor_map(matrices, kElementBytes, batch, rows, depth, slice_lines_, rounds_to_tf32);
  }

  __device__ __forceinline__ bool k_major() const { return k_major_; }

  // What one tile's loads, from all its sharers, bring.
  __device__ __forceinline__ int tile_bytes() const { return tile_bytes_; }

  __device__ __forceinline__ void prefetch_map() const { cute::prefetch_tma_descriptor(&map_); }

  // Asks L2 for a whole tile, which may be done before await_prior_kernels().
  template <int kRows>
  __device__ __forceinline__ void prefetch(int batch, int row, int k) const {
    const int z = batched_ ? batch : 0;
    if (k_major_) return cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map_, k, row, z);
#pragma unroll
    for (int first = 0; first < kRows; first += kSide) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map_, row + first, k, z);
    }
  }

  // Calls `loop(load)`, where `load(tile, barrier, k, further)` fetches kRows rows from depth k and
  // row `row + further`. The branches stay outside the loop, because a lone thread pays about 20
  // cycles for each.
  template <int kRows, class Loop>
  __device__ __forceinline__ void stream(int batch, int row, const Share& share, Loop loop,
                                         CacheHint cache = CacheHint::EVICT_NORMAL) const {
    const auto hint = static_cast<uint64_t>(cache);
    const int z = batched_ ? batch : 0, line = share.slice * slice_lines_;
    with_flags(k_major_, multicast_, [&]<bool kKMajor, bool kMulticast>() {
      loop([&](char* tile, uint64_t* barrier, int k, int further = 0) {
#pragma unroll
        for (int box = 0; box < (kKMajor ? 1 : ceil_div(kRows, kSide)); ++box) {
          char* target = tile + (box * kSide + line) * kBoxBytes;
          const int first = row + further + box * kSide;
          const int x = kKMajor ? k : first, y = (kKMajor ? first : k) + line;
          if constexpr (kMulticast) {
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map_, barrier, share.receivers, hint, target, x,
                                                   y, z);
          } else {
            cute::SM90_TMA_LOAD_3D::copy(&map_, barrier, hint, target, x, y, z);
          }
        }
      });
    });
  }

 private:
  // Filling a row with zeros takes the copy engine longer than loading it, so the rows that a small
  // matrix lacks are left as they are. They only reach sums that are not stored.
  static int slice_rows(int rows, int tile_rows, int sharers) {
    const int needed = sharers == 1 ? rows : 8 * static_cast<int>(ceil_div(rows, 8 * sharers));
    return std::min(needed, tile_rows / sharers);
  }

  CUtensorMap map_;
  int slice_lines_, tile_bytes_;
  bool k_major_, batched_, multicast_;
};

using TileSource = BasicTileSource<2>;

}  // namespace hpc::sm90
