// The persistent kernel around a `SplitShape`. Its last warpgroup loads rows, cuts each into three
// bf16 parts, and stores those side by side, as the copy engine would a head of three times the
// depth. The products take six times as long as in 16 bits, which leaves time for that.
#pragma once

#include "attention/sm90/query_block.cuh"
#include "attention/wide/rows.cuh"
#include "attention/wide/sm90/hopper.h"
#include "core/launch.cuh"

namespace hpc::attention::wide {

using namespace sm90;

// Each part has whole slabs, though the products may stop halfway through the last.
__host__ __device__ constexpr int slabs_of(int width) {
  return (width + kSlabColumns - 1) / kSlabColumns;
}

// A tensor as a block reads it. `group` of the tiles' heads share each of its own.
struct Source {
  Heads heads;
  int depth, group;
};

// A shape's `Extra` arguments derive from this.
struct Sources {
  Source held[2], streamed[2];
};

template <class Shape>
class Splitter {
  static constexpr int kThreads = 4 * kWarpSize, kSlabs = slabs_of(Shape::kWidth);
  // A thread has a pack in each slab of every eighth row.
  static constexpr int kLanes = kSlabColumns / 4, kApart = kThreads / kLanes;
  static constexpr int kHeldPiece = std::min(kSlabs > 2 ? 32 : 128 / kSlabs, Shape::kRows);

 public:
  const QueryArguments<Shape>& arguments;
  typename Shape::Shared& shared;
  QueryRings& rings;

  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (int round = 0;; ++round) {
      // Each warp writes the same, and reads it again for want of registers.
      QueryTile& tile = shared.tiles[round % Shape::kTileSlots];
      Tile dealt{};
      const bool exists = arguments.schedule.deal(Shape::hand(), round, dealt);
      if (leads_warp()) tile = {dealt.sequence, dealt.lane, dealt.first};
      __syncwarp();
      if (!exists) break;
      auto walk = Shape::walk(arguments.call.scoring, tile);
      prefetch_streamed(tile, walk.position());
      hold(tile);
#pragma unroll 1
      for (bool has_more = true; has_more;) {
        const int key = walk.position();
        has_more = walk.advance(Shape::states(arguments.call.scoring, tile));
        if (has_more) prefetch_streamed(tile, walk.position());
        stream(tile, key, 0, shared.keys[rings.keys.stage()], rings.keys);
        stream(tile, key, 1, shared.values + rings.values.stage() * Shape::kKeyBytes, rings.values);
      }
    }
    rings.held.await_empty();
    publish(rings.held);
  }

  static __device__ __forceinline__ int thread() { return threadIdx.x % kThreads; }

 private:
  struct Rows {
    const float* first;
    int64_t stride;
    int count, depth;
  };

  static __device__ __forceinline__ Rows rows_of(const Source& source, const QueryTile& tile,
                                                 int start, int count) {
    const int head = source.group == 1 ? tile.head : unsigned(tile.head) / source.group;
    return {source.heads.row<float>(tile.sequence.batch, head, start) + Shape::first_column(),
            source.heads.row_stride, count,
            min(source.depth - Shape::first_column(), Shape::kWidth)};
  }

  __device__ __forceinline__ Rows held_rows(const QueryTile& tile, int tensor, int row) const {
    return rows_of(arguments.extra.held[tensor], tile, tile.sequence.query_start + tile.first + row,
                   tile.sequence.queries - tile.first - row);
  }

  __device__ __forceinline__ Rows streamed_rows(const QueryTile& tile, int tensor, int key) const {
    return rows_of(arguments.extra.streamed[tensor], tile, tile.sequence.key_start + key,
                   tile.sequence.keys - key);
  }

  // Rows past the last are left as they are: nothing that comes of them is stored.
  __device__ __forceinline__ void hold(const QueryTile& tile) const {
#pragma unroll 1
    for (int i = 0; i < Shape::kHeld; ++i) prefetch<Shape::kRows>(held_rows(tile, i, 0));
#pragma unroll 1
    for (int i = 0; i < Shape::kHeld * Shape::kRows; i += kHeldPiece) {
      const int tensor = i / Shape::kRows, row = i % Shape::kRows;
      const Rows rows = held_rows(tile, tensor, row);
      if (rows.count <= 0) continue;
      char* target = shared.held[rings.held.stage()][tensor] + row * kBoxBytes;
      fill<kHeldPiece, Shape::kRows>(rows, target, rings.held);
    }
    publish(rings.held);
  }

  __device__ __forceinline__ void stream(const QueryTile& tile, int key, int tensor, char* target,
                                         Pipeline& ring) const {
    Shape::around_fill(*this, tile, key, tensor, [&] {
      fill<Shape::kKeys, Shape::kKeys>(streamed_rows(tile, tensor, key), target, ring);
    });
    publish(ring);
  }

  __device__ __forceinline__ void prefetch_streamed(const QueryTile& tile, int key) const {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) prefetch<Shape::kKeys>(streamed_rows(tile, i, key));
  }

  // Into L2, since the registers hold too few loads to hide the way to memory.
  template <int kRows>
  __device__ __forceinline__ void prefetch(const Rows& rows) const {
    constexpr int kSharers = kThreads / kRows, kLineColumns = 32;
    const int row = thread() / kSharers;
    const float* line = rows.first + row * rows.stride;
    const int depth = row < min(rows.count, kRows) ? rows.depth : 0;
#pragma unroll
    for (int i = 0; i < Shape::kWidth; i += kSharers * kLineColumns) {
      const int column = i + thread() % kSharers * kLineColumns;
      if (column < depth) asm volatile("prefetch.global.L2 [%0];" ::"l"(line + column));
    }
  }

  // kRows rows of a tile that has kTileRows. The first loads start before the stage is free.
  template <int kRows, int kTileRows>
  static __device__ __forceinline__ void fill(const Rows& rows, char* tile, Pipeline& ring) {
    constexpr int kPacks = kRows / kApart * kSlabs, kSlabBytes = kTileRows * kBoxBytes;
    constexpr int kAhead = Shape::kLoadsAhead < kPacks ? Shape::kLoadsAhead : kPacks;
    const int row = thread() / kLanes, lane = thread() % kLanes;
    const float* source = rows.first + row * rows.stride + 4 * lane;
    const int rows_left = rows.count - row, columns_left = rows.depth - 4 * lane;
    const uint32_t target =
        cute::cast_smem_ptr_to_uint(tile) + row * kBoxBytes + (8 * lane ^ 16 * row);
    float4 packs[kAhead];
    const auto load = [&](int i) {
      const int column = i % kSlabs * kSlabColumns;
      packs[i % kAhead] =
          load_or_zero(source + column, i / kSlabs * kApart < rows_left && column < columns_left);
      if (i % kSlabs == kSlabs - 1) source += kApart * rows.stride;
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(i);
    ring.await_empty();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const float4& pack = packs[i % kAhead];
      const SplitPair left = parts_of(pack.x, pack.y), right = parts_of(pack.z, pack.w);
#pragma unroll
      for (int part = 0; part < kSplitParts; ++part) {
        const int place =
            (part * kSlabs + i % kSlabs) * kSlabBytes + i / kSlabs * kApart * kBoxBytes;
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(target + place),
                     "r"(left.parts[part]), "r"(right.parts[part])
                     : "memory");
      }
      if (i + kAhead < kPacks) load(i + kAhead);
    }
  }

  static __device__ __forceinline__ float4 load_or_zero(const float* source, bool exists) {
    float4 pack = {};
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
        "@p ld.global.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4]; }"
        : "+f"(pack.x), "+f"(pack.y), "+f"(pack.z), "+f"(pack.w)
        : "l"(source), "r"(int{exists}));
    return pack;
  }

  static __device__ __forceinline__ void publish(Pipeline& ring) {
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (leads_warp()) cutlass::arch::ClusterBarrier::arrive(ring.full_barrier());
    ring.advance();
  }
};

struct NoTurns {
  __device__ explicit NoTurns(int) {}
  __device__ __forceinline__ void await() const {}
  __device__ __forceinline__ void pass() const {}
};

// Two warpgroups take turns at the tensor cores: six products last long enough to hide the other
// group's arithmetic. Deep heads leave room for one group only.
template <int kHeadWidth, int kRows, int kKeys, bool kGeneral, int kHeld>
struct SplitShape : QueryShape<bf16, kSplitParts * slabs_of(kHeadWidth) * kSlabColumns, kRows,
                               kKeys, kGeneral, kHeld> {
  // The cursor works out scores for this type.
  using T = float;
  using OwnTurns = std::conditional_t<kRows == 64, NoTurns, Turns<2>>;
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kProducerRegisters = kRows == 64 ? 160 : 72;
  static constexpr int kConsumerRegisters = kRows == 64 ? 256 : 216;
  static constexpr int kLoadsAhead = kRows == 64 ? 16 : 8;

  // Only backward's lone warpgroup may share a head with a second block: see halves.cuh.
  static constexpr bool kMayHalve = kRows == 64 && kHeld == 2;

  static __device__ __forceinline__ int half() {
    return kMayHalve ? cute::block_rank_in_cluster() : 0;
  }
  static __device__ __forceinline__ int first_column() { return half() * kWidth; }
  static __device__ __forceinline__ int hand() {
    return kMayHalve ? cute::cluster_id_in_grid().x : blockIdx.x;
  }

  // Lets a shape add to a stage of the streamed rows.
  template <class Loader, class Fill>
  static __device__ __forceinline__ void around_fill(const Loader&, const QueryTile&, int, int,
                                                     Fill fill) {
    fill();
  }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    split_kernel(const __grid_constant__ QueryArguments<Shape> arguments) {
  constexpr int kProducerWarps = 4;
  auto& shared = block_memory<typename Shape::Shared>();
  const int warp = uniform(threadIdx.x / kWarpSize);
  QueryRings rings{{shared.barriers[0], Shape::kQueryStages, 1, Shape::half()},
                   {shared.barriers[1], Shape::kStages, 1, Shape::half()},
                   {shared.barriers[2], Shape::kStages, 1, Shape::half()},
                   {shared.barriers[3], 0, 1}};
  rings.held.prepare(warp, kProducerWarps, Shape::kConsumerWarps);
  rings.keys.prepare(warp - 2, kProducerWarps, Shape::kConsumerWarps);
  rings.values.initialize(warp - 4, kProducerWarps, Shape::kConsumerWarps);
  if constexpr (Shape::kMayHalve) {
    if (arguments.cluster > 1) shared.halves.prepare(), cute::cluster_sync();
  }
  await_prior_kernels();

  if (warp >= Shape::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Shape::kProducerRegisters>();
    Splitter<Shape>{arguments, shared, rings}.run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Shape::kConsumerRegisters>();
    Shape::consume(QueryCursor<Shape>(arguments, shared, rings, warp));
  }
}

// Returns whether the tiling asks for this shape.
template <class Shape>
bool launch_split(const Context& context, const AttentionCall& call, const Dropout& dropout,
                  const QueryTiling& tiling, PieceEntry* pieces,
                  const typename Shape::Extra& extra) {
  if (tiling.depth != Shape::kWidth || tiling.rows != Shape::kRows || tiling.keys != Shape::kKeys ||
      tiling.general != Shape::kGeneral) {
    return false;
  }
  const QueryArguments<Shape> arguments{
      .call = call,
      .schedule = {context, call, {Shape::kRows, false}, call.size.heads, tiling.dealing, pieces},
      .dropout = dropout,
      .cluster = tiling.cluster,
      .extra = extra};
  constexpr int kBytes = sizeof(typename Shape::Shared);
  static_assert(kBytes <= 227 * 1024);
  const int cluster = arguments.cluster;
  require(cluster == 1 || (cluster == 2 && Shape::kMayHalve), "a cluster that was compiled");
  launch<split_kernel<Shape>>(
      context, {tiling.dealing.hands * cluster, Shape::kThreads, kBytes, cluster}, arguments);
  return true;
}

// Of a block that holds queries, and in backward the output's gradient.
inline Sources sources_of_queries(const AttentionCall& call, const Heads& grad = {}) {
  const auto [batch, heads, kv_heads, queries, keys, depth, value_depth] = call.size;
  return {{{call.q, depth, 1}, {grad, value_depth, 1}},
          {{call.k, depth, heads / kv_heads}, {call.v, value_depth, heads / kv_heads}}};
}

}  // namespace hpc::attention::wide
