// The stages of a sparse product on Hopper: how they are filled, and summed. A stage holds one
// step: the tile of x, the values of the tile's slabs, and their metadata.
#pragma once

#include "sparse/structured/ending.cuh"
#include "tile/sm90/mma.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::sparse24 {

using sm90::Pipeline;
constexpr int kGroupWarps = kGroupThreads / kWarpSize;
// Of a stage: one thread loads x, and one the weight.
constexpr int kArrivals = 2;

// Must be part of a __grid_constant__ parameter. hpc_ops/sparse/structured/planning.py knows the
// sizes.
struct Stages {
  sm90::BasicTileSource<4> x;
  int values_at, metadata_at, slab_metadata_bytes, bytes;

  Stages(const Product& product, int rows, int tokens, int x_sharers)
      : x(product.x, product.size.batch, product.size.m, product.size.k, tokens, x_sharers,
          product.type == Type::kFp32),
        values_at(tokens * kBoxBytes),
        metadata_at(values_at + rows / kSlabRows * kSlabBytes),
        slab_metadata_bytes(metadata_bytes(product.type == Type::kInt8)),
        bytes(ceil_div(metadata_at + rows / kSlabRows * slab_metadata_bytes, 1024) * 1024) {}
};

// The part of the product that goes through the stages next.
struct Span {
  int batch, row, token, slabs, first_step, steps;
};

// For one thread.
__device__ __forceinline__ void fill_x(Pipeline& ring, const Stages& stages, char* start,
                                       const Span& span, const sm90::Share& share) {
  stages.x.stream<1>(span.batch, span.token, share, [&](auto load) {
#pragma unroll 1
    for (int step = 0; step < span.steps; ++step, ring.advance()) {
      load(start + ring.stage() * stages.bytes, ring.acquire(stages.x.tile_bytes()),
           (span.first_step + step) * kStepWords);
    }
  });
}

// A block's slice of the values or of the metadata, step by step.
class SlabStream {
 public:
  __device__ __forceinline__ SlabStream(const Product& product, const char* data, int slab_bytes,
                                        const Span& span, int slice = 0, int sharers = 1)
      : bytes_(span.slabs * slab_bytes / sharers),
        offset_(slice * bytes_),
        stride_(int64_t{product.slabs()} * slab_bytes),
        source_(data + product.slab_index(span.batch, span.first_step, span.row) * slab_bytes +
                offset_) {}

  __device__ __forceinline__ void prefetch_next() {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source_), "r"(bytes_));
    source_ += stride_;
  }

  template <bool kMulticast>
  __device__ __forceinline__ void load_next(uint32_t tile, uint32_t barrier, uint16_t receivers,
                                            sm90::CacheHint hint) {
#define HPC_BULK_COPY(form, operands)                                                       \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" form     \
               ".L2::cache_hint [%0], [%1], %2, [%3], " operands ";" ::"r"(tile + offset_), \
               "l"(source_), "r"(bytes_), "r"(barrier), "h"(receivers),                     \
               "l"(static_cast<uint64_t>(hint))                                             \
               : "memory")
    if constexpr (kMulticast) {
      HPC_BULK_COPY(".multicast::cluster", "%4, %5");
    } else {
      HPC_BULK_COPY("", "%5");
    }
#undef HPC_BULK_COPY
    source_ += stride_;
  }

 private:
  const int bytes_, offset_;
  const int64_t stride_;
  const char* source_;
};

// For one thread.
template <bool kMulticast>
__device__ __forceinline__ void fill_weight(Pipeline& ring, const Stages& stages, char* start,
                                            const Product& product, const Span& span,
                                            const sm90::Share& share, sm90::CacheHint hint) {
  const int sharers = kMulticast ? __popc(share.receivers) : 1;
  SlabStream values(product, product.values, kSlabBytes, span, share.slice, sharers);
  SlabStream metadata(product, product.metadata, stages.slab_metadata_bytes, span, share.slice,
                      sharers);
  const int bytes = span.slabs * (kSlabBytes + stages.slab_metadata_bytes);
#pragma unroll 1
  for (int step = 0; step < span.steps; ++step, ring.advance()) {
    const uint32_t stage = cute::cast_smem_ptr_to_uint(start) + ring.stage() * stages.bytes;
    const uint32_t barrier = cute::cast_smem_ptr_to_uint(ring.acquire(bytes));
    values.load_next<kMulticast>(stage + stages.values_at, barrier, share.receivers, hint);
    metadata.load_next<kMulticast>(stage + stages.metadata_at, barrier, share.receivers, hint);
  }
}

// Chunks need no swizzle: 8 rows of one are 128 bytes together.
__device__ __forceinline__ uint64_t chunks_descriptor(uint32_t start_in_packs) {
  return uint64_t{8} << 32 | (start_in_packs + (kChunkBytes / 16 << 16));
}

// Starts adding half of a step for one slab, or replacing the sums by it.
template <class T, int kHalf, class Sum, int kValues>
__device__ __forceinline__ void multiply(Sum (&sums)[kValues], uint64_t values, uint64_t x,
                                         uint32_t places, bool add) {
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kK = gmma::Major::K;
  using Shape =
      cute::tuple<cute::Int<kSlabRows>, cute::Int<2 * kValues>, cute::Int<64 / int{sizeof(T)}>>;
  const auto instruction = [] {
    if constexpr (sizeof(T) == 1) {
      return gmma::ss_op_selector_sparse<T, T, int32_t, Shape>();
    } else {
      return gmma::ss_op_selector_sparse<T, T, float, Shape, kK, kK, gmma::ScaleIn::One,
                                         gmma::ScaleIn::One, static_cast<gmma::SparseSel>(kHalf)>();
    }
  };
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    decltype(instruction())::fma(values, x, sums[kIndex]..., places,
                                 static_cast<gmma::ScaleOut>(add));
  }(std::make_index_sequence<kValues>());
}

// An instruction reads its places from their register until it ends, yet ptxas reuses that
// register at once. So a store that never happens, but might for all it knows, follows the wait.
template <int kCount>
__device__ __forceinline__ void keep_until_here(const uint32_t (&places)[kCount],
                                                const Stages& stages) {
#pragma unroll
  for (const uint32_t word : places) {
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, 0; @p st.shared.b32 [%1], %0; }" ::"r"(word),
                 "r"(stages.bytes)
                 : "memory");
  }
}

// A warpgroup's sums for kSlabs slabs from `slab` on, each laid out as an `sm90::Accumulator`.
// It calls `meanwhile(step)` while each even step runs.
template <class T, class Sum, int kSlabs, int kValues, class Meanwhile>
__device__ __forceinline__ void sum_as(Sum (&sums)[kSlabs][kValues], Pipeline& ring,
                                       const Stages& stages, const char* start, int slab, int steps,
                                       Meanwhile meanwhile) {
  constexpr int kWords = metadata_bytes(sizeof(T) == 1) / kGroupThreads / 4;
  const sm90::TileAddress first_x = sm90::TileAddress::of(start);
  const uint32_t first_values =
      (cute::cast_smem_ptr_to_uint(start) % 0x40000 + stages.values_at + slab * kSlabBytes) / 16;
  const uint32_t* metadata = reinterpret_cast<const uint32_t*>(start + stages.metadata_at) +
                             slab * kWords * kGroupThreads + threadIdx.x % kGroupThreads;
  const int stage_packs = stages.bytes / 16;
  using Places = uint32_t[kSlabs * kWords];
  const auto take_step = [&](int step, Places& places, const Places& earlier, auto meanwhile) {
    ring.await_full();
    const int stage = ring.stage() * stage_packs;
#pragma unroll
    for (int i = 0; i < kSlabs * kWords; ++i) {
      places[i] = metadata[4 * stage + i * kGroupThreads];
      cute::warpgroup_fence_operand(places[i]);
    }
    const auto add_half = [&]<int kHalf>() {
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        const int offset = (i * kSlabBytes + 2 * kHalf * kChunkBytes) / 16;
        multiply<T, kHalf>(sums[i], chunks_descriptor(first_values + stage + offset),
                           first_x.offset(16, stage + 4 * kHalf).descriptor(),
                           places[i * kWords + kHalf % kWords], kHalf || step > 0);
      }
    };
    cute::warpgroup_arrive();
    add_half.template operator()<0>();
    add_half.template operator()<1>();
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    keep_until_here(earlier, stages);
    ring.release_previous(step > 0);
    ring.advance();
    meanwhile(step);
  };
  Places even = {}, odd = {};
#pragma unroll 1
  for (int step = 0; step < steps; step += 2) {
    take_step(step, even, odd, meanwhile);
    if (step + 1 < steps) take_step(step + 1, odd, even, [](int) {});
  }
  cute::warpgroup_wait<0>();
  keep_until_here(even, stages);
  keep_until_here(odd, stages);
  ring.release_previous();
#pragma unroll
  for (int i = 0; i < kSlabs * kValues; ++i) {
    cute::warpgroup_fence_operand(sums[i / kValues][i % kValues]);
  }
}

template <class Sum, int kSlabs, int kValues, class... Rest>
__device__ __forceinline__ void sum_steps(Type type, Sum (&sums)[kSlabs][kValues], Rest&&... rest) {
  if constexpr (std::is_integral_v<Sum>) {
    sum_as<int8_t>(sums, rest...);
  } else if (type == Type::kBf16) {
    sum_as<cute::bfloat16_t>(sums, rest...);
  } else if (type == Type::kFp16) {
    sum_as<cute::half_t>(sums, rest...);
  } else {
    sum_as<cute::tfloat32_t>(sums, rest...);
  }
}

}  // namespace hpc::sparse24
