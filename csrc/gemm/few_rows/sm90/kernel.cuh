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
// The stages follow the barriers, and the finished tile then takes their place.
constexpr int kBarrierBytes = 1024;

struct FewRowsArguments {
  sm90::TileSource large, thin;
  Destination destination;
  Matrices large_matrices;
  Flow flow;
  int large_bytes, stage_bytes;
};

template <class T, int kTokens>
struct FewRowsBlock {
  using Sum = sm90::Accumulator<T, kTokens>;

  const FewRowsArguments& arguments;
  const Piece& piece;
  char* stages;
  sm90::Pipeline pipeline;

  // Each of `threads` asks for whole lines, which memory serves faster than a stage's short pieces.
  __device__ __forceinline__ void prefetch(int threads) const {
    const auto [stride, batch_stride, k_major] = arguments.large_matrices.layout;
    const int k = piece.first_step * kSquareSide;
    const int depth = min(min(arguments.flow.prefetched, piece.steps) * kSquareSide,
                          arguments.destination.output.size.k - k);
    const int lines = k_major ? piece.rows : depth;
    const int bytes = (k_major ? depth : piece.rows) / kPackSize<T> * 16;
    const T* first = static_cast<const T*>(arguments.large_matrices.data) +
                     piece.batch * batch_stride +
                     (k_major ? piece.row * stride + k : k * stride + piece.row);
#pragma unroll 1
    for (int line = threadIdx.x; line < lines && bytes; line += threads) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + line * stride),
                   "r"(bytes));
    }
  }

  template <int kRows>
  __device__ __forceinline__ void produce(const sm90::TileSource& source, int row, int offset) {
    source.stream<kRows>(piece.batch, row, {}, [&](auto load) {
      await_prior_kernels(false);
#pragma unroll 1
      for (int step = 0; step < piece.steps; ++step, pipeline.advance()) {
        load(stages + pipeline.stage() * arguments.stage_bytes + offset,
             pipeline.acquire(source.tile_bytes()), (piece.first_step + step) * kSquareSide);
      }
    });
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
    float* first = reinterpret_cast<float*>(stages) + layout.at(row, lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < Sum::kValues; ++i) {
      const int below = i / 2 % 2 * 8;
      if (row + below < piece.rows) first[layout.at(below, i / 4 * 8 + i % 2)] = sum.values[i];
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
  auto& barriers = *reinterpret_cast<sm90::PipelineBarriers*>(few_rows_shared);
  Block block{arguments,
              piece,
              few_rows_shared + kBarrierBytes,
              {barriers, arguments.flow.stages, 1, piece.rank}};
  block.pipeline.initialize(warp, kProducerWarps, consumer_warps);
  const StagedTile<T> tile(arguments.destination, piece);

  if (producer < 0) {
    block.prefetch(consumer_warps * kWarpSize);
    tile.prefetch_addends();
    typename Block::Sum sum;
    block.consume(sum, warp);
    // The other warps may still be reading the stages.
    asm volatile("bar.sync 1, %0;" ::"r"(consumer_warps * kWarpSize) : "memory");
    block.stage(sum, warp);
  } else {
    if (cute::elect_one_sync()) {
      if (producer == 1) {
        constexpr int kRows = std::max(kTokens, kSquareSide);
        block.template produce<kRows>(arguments.thin, piece.token, arguments.large_bytes);
      } else if (consumer_warps == kGroupWarps) {
        block.template produce<kSquareSide>(arguments.large, piece.row, 0);
      } else {
        block.template produce<2 * kSquareSide>(arguments.large, piece.row, 0);
      }
    }
    __syncwarp();
    await_prior_kernels();
    tile.prefetch_addends();
  }
  tile.template finish<(kTokens > 32 ? 4 : 1)>(reinterpret_cast<const float*>(block.stages));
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
  const FewRowsArguments arguments{{large, size.batch, grid.rows(), size.k, cut.tile_rows, 1},
                                   {thin, size.batch, grid.tokens(), size.k, thin_rows, 1},
                                   destination,
                                   large,
                                   flow,
                                   cut.tile_rows * kBoxBytes,
                                   (cut.tile_rows + thin_rows) * kBoxBytes};
  // A warpgroup reads 64 rows, though the tile may end sooner.
  const int overhang = std::max(groups * kSquareBytes - arguments.stage_bytes, 0);
  const int tile_bytes = destination.layout.floats * sizeof(float);
  const LaunchShape shape{
      grid.blocks(), (groups * kGroupWarps + kProducerWarps) * kWarpSize,
      kBarrierBytes + std::max(flow.stages * arguments.stage_bytes + overhang, tile_bytes),
      cut.cluster};
  dispatch_value<8, 16, 32, 64, 128, 256>(cut.tile_tokens, [&]<int kTokens>() {
    launch<few_rows_kernel<T, kTokens>>(context, shape, arguments);
  });
  sum_parts(context, partials, cut.parts, output, dtype);
}

}  // namespace hpc::thin
