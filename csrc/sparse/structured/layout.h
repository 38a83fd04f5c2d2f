// The compressed layout, which docs/sparse_linear.md describes. A slab is 64 rows of the weight,
// and a step is the columns that meet 128 bytes of x. For each step and slab there are four chunks
// of [64 rows, 16 bytes] of kept values, and their places in the order of a warpgroup's threads.
#pragma once

namespace hpc::sparse24 {

constexpr int kSlabRows = 64, kChunks = 4;
constexpr int kChunkBytes = kSlabRows * 16, kSlabBytes = kChunks * kChunkBytes;
constexpr int kGroupThreads = 128;
constexpr int kStepWords = 32;  // Of x.

// The metadata of one step of one slab.
__host__ __device__ constexpr int metadata_bytes(bool is_int8) {
  return (is_int8 ? 2 : 1) * kGroupThreads * 4;
}

}  // namespace hpc::sparse24
