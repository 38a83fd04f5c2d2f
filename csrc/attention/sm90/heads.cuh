// Lets the copy engine move tiles of heads, cut off at the end of their own sequence.
//
// In shared memory a tile is a stack of slabs, each 128 bytes of every row, with the 128-byte
// swizzle.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "attention/params.h"
#include "core/context.h"
#include "core/error.h"
#include "core/matrices.h"

namespace hpc::attention::sm90 {

constexpr int kSlabColumns = 64;  // Of 16 bits.

// Of a tile's first row.
struct MapPlace {
  int row, head, batch;
};

// Must be (part of) a __grid_constant__ kernel parameter.
//
// A packed sequence's end is not the tensor's. So the map has kEndRow rows, a sequence is placed at
// their end, and two more coordinates move the address back: one steps by rows to the sequence's
// end, and one takes kEndRow rows off, modulo 2^64. The base itself cannot move, since the copy
// engine faults if that is not mapped.
class HeadsMap {
  static constexpr int kEndRow = 1 << 30;
  static constexpr int64_t kWrappingStride = int64_t{1} << 34;

 public:
  HeadsMap() = default;
  HeadsMap(const Heads& heads, int element_bytes, int batch, int count, int rows, int depth,
           bool packed, int box_rows)
      : end_row_(packed ? kEndRow : 0),
        has_heads_(heads.head_stride != 0),
        has_batches_(heads.batch_stride != 0) {
    const int64_t row_bytes = heads.row_stride * element_bytes;
    const auto bytes = [&](int64_t stride) { return stride ? stride * element_bytes : row_bytes; };
    require(!packed || row_bytes < kWrappingStride, "packed tokens less than 16 GiB apart");
    const int batches = packed ? rows + 1 : has_batches_ ? batch : 1;
    map_ =
        tensor_map(heads.data, element_bytes,
                   {depth, packed ? kEndRow : rows, has_heads_ ? count : 1, batches, end_row_ + 1},
                   {row_bytes, bytes(heads.head_stride), bytes(heads.batch_stride),
                    packed ? kWrappingStride - row_bytes : row_bytes},
                   box_rows);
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
    if (end_row_) return {end_row_ - length + row, head, start + length};
    return {row, head, has_batches_ ? batch : 0};
  }

  // One box, with zeros past the edges. `receivers` is a mask of cluster ranks, or zero.
  __device__ __forceinline__ void load(void* target, uint64_t* barrier, int column, MapPlace place,
                                       uint16_t receivers = 0) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const auto [row, head, batch] = place;
    if (receivers) {
      cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map_, barrier, receivers, kHint, target, column, row,
                                             head, batch, end_row_);
    } else {
      cute::SM90_TMA_LOAD_5D::copy(&map_, barrier, kHint, target, column, row, head, batch,
                                   end_row_);
    }
  }

  // For a whole warp: stores a box up to the edges, or adds one of fp32 atomically. Given a branch
  // for one lane, the compiler would take the caller's loop for divergent, and move its descriptors
  // to registers.
  template <bool kAdds = false>
  __device__ __forceinline__ void store(const void* source, int column, MapPlace place) const {
#define HPC_STORE_BOX(instruction)                                                    \
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff;\n@p " instruction         \
               ".bulk_group [%0, {%2, %3, %4, %5, %6}], [%1]; }" ::"l"(&map_),        \
               "r"(cute::cast_smem_ptr_to_uint(source)), "r"(column), "r"(place.row), \
               "r"(place.head), "r"(place.batch), "r"(end_row_)                       \
               : "memory")
    if constexpr (kAdds) {
      HPC_STORE_BOX("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add");
    } else {
      HPC_STORE_BOX("cp.async.bulk.tensor.5d.global.shared::cta");
    }
#undef HPC_STORE_BOX
  }

  // Into L2.
  __device__ __forceinline__ void prefetch(int column, MapPlace place) const {
    cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map_, column, place.row, place.head, place.batch,
                                           end_row_);
  }

 private:
  CUtensorMap map_;
  int end_row_;
  bool has_heads_, has_batches_;
};

}  // namespace hpc::attention::sm90
