// A block streams one range of K for one tile. Two threads feed the pipeline, one for each factor,
// and one or two warpgroups multiply 64 rows of the large factor each by all the tile's tokens.
#pragma once

#include "core/launch.cuh"
#include "gemm/few_rows/sm90/few_rows.h"
#include "gemm/thin/staged_tile.cuh"
#include "tile/sm90/loader.cuh"
#include "tile/sm90/mma.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::thin {

using sm90::kSquareBytes, sm90::kSquareSide;

constexpr int kProducerWarps = 2, kGroupWarps = 4, kWarpRows = 16;
constexpr int kMostThreads = (2 * kGroupWarps + kProducerWarps) * kWarpSize;
// Up to this many tokens, the inbox has memory of its own, and can be open from the start.
constexpr int kTokensOfOwnInbox = 32;

// The stages follow, and the finished tile then takes their place.
struct alignas(1024) FewRowsBarriers {
  sm90::PipelineBarriers pipeline;
  uint64_t inbox;
};

struct FewRowsArguments {
  sm90::TileSource large, thin;
  Destination destination;
  Flow flow;
  int large_bytes, stage_bytes, inbox_offset;
};

template <class T, int kTokens>
struct FewRowsBlock {
  using Sum = sm90::Accumulator<T, kTokens>;

  const FewRowsArguments& arguments;
  const Piece& piece;
  char* stages;
  sm90::Pipeline pipeline;

  template <int kRows, bool kIsLarge>
  __device__ __forceinline__ void produce() {
    const sm90::TileSource& source = kIsLarge ? arguments.large : arguments.thin;
    const Flow& flow = arguments.flow;
    const int row = kIsLarge ? piece.row : piece.token;
    char* first_stage = stages + (kIsLarge ? 0 : arguments.large_bytes);
    // Of the blocks that share these rows, one asks for them.
    const bool prefetches = (kIsLarge ? piece.token : piece.row) == 0;
#pragma unroll 1
    for (int step = 0; prefetches && step < min(flow.prefetched, piece.steps); ++step) {
      source.prefetch<kRows>(piece.batch, row, (piece.first_step + step) * kSquareSide);
    }
    const auto loop = [&](auto load) {
      await_prior_kernels(false);
#pragma unroll 1
      for (int step = 0; step < piece.steps; ++step, pipeline.advance()) {
        load(first_stage + pipeline.stage() * arguments.stage_bytes,
             pipeline.acquire(source.tile_bytes()), (piece.first_step + step) * kSquareSide);
      }
    };
    using enum sm90::CacheHint;
    const bool evicts = kIsLarge ? flow.evicts_large : flow.evicts_thin;
    source.stream<kRows>(piece.batch, row, {}, loop, evicts ? EVICT_FIRST : EVICT_NORMAL);
  }

  __device__ __forceinline__ void consume(Sum& sum, int warp) {
    const auto large = sm90::TileAddress::of(stages).offset(kSquareBytes, warp / kGroupWarps);
    const auto thin = sm90::TileAddress::of(stages).offset(arguments.large_bytes);
    const int admitting_step = max(piece.steps - 1 - arguments.flow.notice, 0);
    const auto loop = [&]<bool kLargeKMajor, bool kThinKMajor>() {
      await_prior_kernels(false);
#pragma unroll 1
      for (int step = 0; step < piece.steps; ++step, pipeline.advance()) {
        if (step == admitting_step) admit_next_kernel();
        pipeline.await_full();
        sum.template multiply<kLargeKMajor, kThinKMajor>(
            large.offset(arguments.stage_bytes, pipeline.stage()),
            thin.offset(arguments.stage_bytes, pipeline.stage()), step > 0, [](int) {});
        sum.await_all_but_last();
        pipeline.release_previous(step > 0);
      }
    };
    sm90::with_flags(arguments.large.k_major(), arguments.thin.k_major(), loop);
    sum.await_all();
  }

  __device__ __forceinline__ void stage(const Sum& sum, int warp) const {
    const TileLayout& layout = arguments.destination.layout;
    const int lane = threadIdx.x % kWarpSize, row = warp * kWarpRows + lane / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= piece.rows) break;
      float* first = reinterpret_cast<float*>(stages) + layout.at(row + 8 * half, lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        first[layout.at(0, i / 2 * 8 + i % 2)] = sum.values[i / 2 * 4 + 2 * half + i % 2];
      }
    }
  }
};

template <class T, int kTokens>
__global__ void __launch_bounds__(kMostThreads, kTokens > 128 ? 1 : 2)
    few_rows_kernel(const __grid_constant__ FewRowsArguments arguments) {
  using Block = FewRowsBlock<T, kTokens>;
  extern __shared__ __align__(1024) char few_rows_shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const int consumer_warps = blockDim.x / kWarpSize - kProducerWarps;
  const int producer = warp - consumer_warps;
  if (producer == 0) arguments.large.prefetch_map();
  if (producer == 1) arguments.thin.prefetch_map();
  const Piece piece = arguments.destination.grid.piece(blockIdx.x);
  auto& barriers = *reinterpret_cast<FewRowsBarriers*>(few_rows_shared);
  char* stages = few_rows_shared + sizeof(barriers);
  Block block{arguments, piece, stages, {barriers.pipeline, arguments.flow.stages, 1, piece.rank}};
  block.pipeline.initialize(warp, kProducerWarps, consumer_warps);
  const StagedTile<T> tile(
      arguments.destination, piece,
      {reinterpret_cast<float4*>(stages),
       reinterpret_cast<float4*>(stages + arguments.inbox_offset), &barriers.inbox});
  if (kTokens <= kTokensOfOwnInbox || producer >= 0) tile.open();

  if (producer < 0) {
    tile.prefetch_addends();
    typename Block::Sum sum;
    block.consume(sum, warp);
    if (kTokens > kTokensOfOwnInbox) tile.open();
    // The other warps may still be reading the stages.
    asm volatile("bar.sync 1, %0;" ::"r"(consumer_warps * kWarpSize) : "memory");
    block.stage(sum, warp);
  } else {
    if (cute::elect_one_sync()) {
      if (producer == 1) {
        block.template produce<std::max(kTokens, kSquareSide), false>();
      } else if (consumer_warps == kGroupWarps) {
        block.template produce<kSquareSide, true>();
      } else {
        block.template produce<2 * kSquareSide, true>();
      }
    }
    __syncwarp();
    await_prior_kernels();
    tile.prefetch_addends();
  }
  tile.template finish<(kTokens > 32 ? 4 : 1)>();
}

template <class T>
void few_rows_in(const Context& context, const FewRowsParams& params) {
  const auto& [large, thin, output, partials, dtype, cut, flow] = params;
  const ProductSize& size = output.size;
  const Destination destination(output, cut, kSquareSide, partials);
  const Grid& grid = destination.grid;
  const int groups = ceil_div(cut.tile_rows, kSquareSide);
  require(groups <= 2 && cut.tile_rows % (large.layout.row_major ? 8 : kSquareSide) == 0,
          "a tile that the copy engine can load");
  require(flow.stages >= 2 && flow.stages <= sm90::kMaxStages, "from 2 to 12 stages");
  const int thin_rows = std::max(cut.tile_tokens, thin.layout.row_major ? 0 : kSquareSide);
  const int stage_bytes = (cut.tile_rows + thin_rows) * kBoxBytes;
  // A warpgroup reads 64 rows, though the tile may end sooner.
  const int ring_bytes =
      flow.stages * stage_bytes + std::max(groups * kSquareBytes - stage_bytes, 0);
  const int tile_bytes = destination.layout.floats * sizeof(float);
  const int inbox_offset =
      cut.tile_tokens <= kTokensOfOwnInbox ? std::max(ring_bytes, tile_bytes) : tile_bytes;
  const int inbox_end = inbox_offset + destination.layout.inbox_floats * sizeof(float);
  const FewRowsArguments arguments{{large, size.batch, grid.rows(), size.k, cut.tile_rows, 1},
                                   {thin, size.batch, grid.tokens(), size.k, thin_rows, 1},
                                   destination,
                                   flow,
                                   cut.tile_rows * kBoxBytes,
                                   stage_bytes,
                                   inbox_offset};
  const LaunchShape shape{grid.blocks(), (groups * kGroupWarps + kProducerWarps) * kWarpSize,
                          int{sizeof(FewRowsBarriers)} + std::max(ring_bytes, inbox_end),
                          cut.cluster};
  dispatch_value<8, 16, 32, 64, 128, 256>(cut.tile_tokens, [&]<int kTokens>() {
    launch<few_rows_kernel<T, kTokens>>(context, shape, arguments);
  });
  sum_parts(context, partials, cut.parts, output, dtype);
}

}  // namespace hpc::thin
