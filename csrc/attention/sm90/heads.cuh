// Lets the copy engine move tiles of heads, cut off at the end of their own sequence.
//
// In shared memory a tile is a stack of slabs, each 128 bytes of every row, with the 128-byte
// swizzle.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "attention/params.h"
#include "core/context.h"
#include "core/matrices.h"

namespace hpc::attention::sm90 {

constexpr int kSlabColumns = 64;  // Of 16 bits.

// Of a tile's first row.
struct MapPlace {
  int row, head, batch;
};

// Must be (part of) a __grid_constant__ kernel parameter.
//
// A packed sequence's end is not the tensor's. So the map's rows end at an address that the fourth
// coordinate, which also steps by rows, moves to the sequence's end.
class HeadsMap {
 public:
  HeadsMap() = default;
  HeadsMap(const Heads& heads, int element_bytes, int batch, int count, int rows, int depth,
           bool packed, int box_rows)
      : packed_rows_(packed ? rows : 0),
        has_heads_(heads.head_stride != 0),
        has_batches_(heads.batch_stride != 0) {
    const int64_t row_bytes = heads.row_stride * element_bytes;
    const auto bytes = [&](int64_t stride) { return stride ? stride * element_bytes : row_bytes; };
    const auto address = reinterpret_cast<uintptr_t>(heads.data) - packed_rows_ * row_bytes;
    map_ = tensor_map(reinterpret_cast<void*>(address), element_bytes,
                      {depth, rows, has_heads_ ? count : 1,
                       packed         ? rows + 1
                       : has_batches_ ? batch
                                      : 1},
                      {row_bytes, bytes(heads.head_stride), bytes(heads.batch_stride)}, box_rows);
  }

  static HeadsMap of_queries(const AttentionCall& call, const Heads& heads, int depth, int box_rows,
                             int element_bytes = 2) {
    const AttentionSize& size = call.size;
    return {heads,
            element_bytes,
            size.batch,
            size.heads,
            size.queries,
            depth,
            call.offsets.queries != nullptr,
            box_rows};
  }

  static HeadsMap of_keys(const AttentionCall& call, const Heads& heads, int depth, int box_rows,
                          int element_bytes = 2) {
    const AttentionSize& size = call.size;
    return {heads,
            element_bytes,
            size.batch,
            size.kv_heads,
            size.keys,
            depth,
            call.offsets.keys != nullptr,
            box_rows};
  }

  __device__ __forceinline__ const CUtensorMap* map() const { return &map_; }

  // `start` and `length` are the sequence's, and `row` is within it.
  __device__ __forceinline__ MapPlace place(int batch, int head, int start, int length,
                                            int row) const {
    head = has_heads_ ? head : 0;
    if (packed_rows_) return {packed_rows_ - length + row, head, start + length};
    return {row, head, has_batches_ ? batch : 0};
  }

  // One box, with zeros past the edges. `receivers` is a mask of cluster ranks, or zero.
  __device__ __forceinline__ void load(void* target, uint64_t* barrier, int column, MapPlace place,
                                       uint16_t receivers = 0) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const auto [row, head, batch] = place;
    if (receivers) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map_, barrier, receivers, kHint, target, column, row,
                                             head, batch);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&map_, barrier, kHint, target, column, row, head, batch);
    }
  }

  // Adds a box of fp32 atomically, up to the edges.
  __device__ __forceinline__ void add(const void* source, int column, MapPlace place) const {
    cute::SM90_TMA_REDUCE_ADD_4D::copy(&map_, source, column, place.row, place.head, place.batch);
  }

  // Into L2.
  __device__ __forceinline__ void prefetch(int column, MapPlace place) const {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map_, column, place.row, place.head, place.batch);
  }

 private:
  CUtensorMap map_;
  int packed_rows_;
  bool has_heads_, has_batches_;
};

}  // namespace hpc::attention::sm90
