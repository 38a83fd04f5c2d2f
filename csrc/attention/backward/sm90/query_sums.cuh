// A key block's third warpgroup. It multiplies the others' slopes by the keys, 64 x 64 at a time,
// and has the copy engine add the result to the fp32 sums of the gradient of q.
#pragma once

#include "attention/backward/sm90/key_block.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
struct QuerySummer {
  using Factor = Operand<Shape::kKeys, true>;
  static constexpr int kBoxColumns = kBoxBytes / sizeof(float), kWarpBoxBytes = 16 * kBoxBytes;

  const KeyArguments& arguments;
  typename Shape::Shared& shared;
  KeyRings& rings;
  const int warp;
  int buffer = 0;

  __device__ __forceinline__ void run() {
    for (unsigned step_index = 0;; release(rings.held)) {
      __syncwarp();  // Or ptxas takes the loops for divergent, and has no registers for them.
      rings.held.await_full();
      const Sequence& sequence = shared.tile(rings.held).sequence;
      if (uniform(sequence.keys) == 0) break;
#pragma unroll 1
      for (bool has_more = true; has_more; ++step_index, release(rings.handed)) {
        rings.handed.await_full();
        const KeyStep& step = shared.steps[step_index % Shape::kStepSlots];
        has_more = uniform(step.head) >= 0;
        if (!has_more) continue;
        add_piece<0, 0>(sequence, step);
        if constexpr (Shape::kRows > 64) add_piece<1, 0>(sequence, step);
        if constexpr (Shape::kSlabs > 1) add_piece<0, 1>(sequence, step);
      }
    }
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

  // A run of 64 queries, by a slab of columns.
  template <int kRun, int kSlab>
  __device__ __forceinline__ void add_piece(const Sequence& sequence, const KeyStep& step) {
    constexpr int kColumns = std::min(Shape::kDepth - kSlab * kSlabColumns, +kSlabColumns);
    const auto slopes = Factor::at(shared.handed(0) + kRun * Factor::kSlabBytes);
    const auto keys = Factor::at(shared.held[0][0] + kSlab * Factor::kSlabBytes);
    float sums[kColumns / 2];
    start_product<typename Shape::T, Shape::kKeys>(
        sums, slopes.moved(Shape::kHandedBytes, rings.handed.stage()),
        keys.moved(2 * Shape::kKeyBytes, Shape::kKeyStages > 1 ? rings.held.stage() : 0), false);
    cute::warpgroup_wait<0>();
    pin(sums);
    const int row = step.row + 64 * kRun + 16 * warp;
    buffer = Shape::kRows * Shape::kSlabs > 64 ? kRun + kSlab : 1 - buffer;
    char* boxes = shared.staged() + (2 * warp + buffer) * 2 * kWarpBoxBytes;
    asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 4) {
      const int half = i / 4 % 2, pack = (lane_column() + i / 8 % 2) ^ lane_row();
      const float* pairs = &sums[i / 8 * 8 + 2 * half];
      char* line = boxes + i / 16 * kWarpBoxBytes + (lane_row() + 8 * half) * kBoxBytes;
      reinterpret_cast<float4*>(line)[pack] = {pairs[0], pairs[1], pairs[4], pairs[5]};
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    const MapPlace place = arguments.sums.place(sequence.batch, step.head, sequence.query_start,
                                                sequence.queries, row);
#pragma unroll
    for (int box = 0; box < kColumns / kBoxColumns; ++box) {
      arguments.sums.store<true>(boxes + box * kWarpBoxBytes,
                                 kSlab * kSlabColumns + box * kBoxColumns,
                                 {uniform(place.row), uniform(place.head), uniform(place.batch)});
    }
    cute::tma_store_arrive();
  }
};

}  // namespace hpc::attention::sm90
