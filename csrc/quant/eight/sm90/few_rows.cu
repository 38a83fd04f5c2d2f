// The kernel for few rows of x, or tokens. A block streams one range of K for some rows of the
// weight, which go on wgmma's 64-row side, and the blocks of a cluster add up their ranges.
#include "core/launch.cuh"
#include "gemm/thin/staged_tile.cuh"
#include "quant/eight/sm90/main_loops.cuh"
#include "quant/eight/sm90/products.h"
#include "quant/eight/tile_end.cuh"

namespace hpc::quant::eight {
namespace {

// They load the weight, x, and the scales and terms.
constexpr int kProducerWarps = 3;
// Up to this many tokens, the inbox has memory of its own, and can be open from the start.
constexpr int kTokensOfOwnInbox = 32;
constexpr uint32_t kZeroPointBarrier = 2;

struct FewRowsArguments {
  ByteSource weight, x;
  thin::Grid grid;
  thin::TileLayout layout;
  Product product;
  thin::Flow flow;
  // From the first stage, where the finished tile goes too.
  int a_bytes, stage_bytes, inbox_offset, scales_offset;
};

// hpc_ops/quant/routes/eight/few_rows.py knows the size, and those of what follows.
template <int kTokens>
struct alignas(1024) FewRowsShared {
  uint4 ones[8 * kBoxBytes / sizeof(uint4)];  // Eight tokens, whose products sum the weight's rows.
  TileEnd<kTokens, kMostRows> end;
  sm90::PipelineBarriers ring;
  uint64_t inbox;
};

template <class Sum, int kTokens>
struct FewRowsBlock {
  static constexpr StepScales kStepwise = StepScales::kColumns;

  const FewRowsArguments& arguments;
  const Product& product;
  const thin::Piece& piece;
  FewRowsShared<kTokens>& shared;
  const Stages stages;
  ScaleRing scale_ring;
  Pipeline ring;

  // For the zero points of x. A kernel before this one would have to read the weight once more.
  __device__ __forceinline__ bool sums_rows() const {
    return std::is_integral_v<Sum> && product.x.zero_points;
  }

  // The consumers, and the warp that loads the terms.
  static __device__ __forceinline__ int zero_point_threads() {
    return blockDim.x - (kProducerWarps - 1) * kWarpSize;
  }

  __device__ __forceinline__ void fill_ones() {
    constexpr uint32_t kOnes = 0x01010101;
    if (threadIdx.x < std::extent_v<decltype(shared.ones)>)
      shared.ones[threadIdx.x] = make_uint4(kOnes, kOnes, kOnes, kOnes);
    cutlass::arch::fence_view_async_shared();
  }

  template <bool kIsWeight>
  __device__ __forceinline__ void load_factor() {
    const ByteSource& source = kIsWeight ? arguments.weight : arguments.x;
    const thin::Flow& flow = arguments.flow;
    const int row = kIsWeight ? piece.row : piece.token;
    // Of the blocks that share these rows, one asks for them.
    const bool prefetches = (kIsWeight ? piece.token : piece.row) == 0;
#pragma unroll 1
    for (int step = 0; prefetches && step < min(flow.prefetched, piece.steps); ++step) {
      source.prefetch<kMostRows>(0, row, (piece.first_step + step) * kStepDepth);
    }
    const auto fill = [&](auto load) {
      await_prior_kernels(false);
      fill_tiles(ring, stages, kIsWeight, source.tile_bytes(), piece.first_step, piece.steps, load);
    };
    using enum sm90::CacheHint;
    const bool evicts = kIsWeight ? flow.evicts_large : flow.evicts_thin;
    source.stream<kMostRows>(0, row, {}, fill, evicts ? EVICT_FIRST : EVICT_NORMAL);
  }

  __device__ __forceinline__ void load_scales() {
    await_prior_kernels(false);
    if constexpr (!std::is_integral_v<Sum>) {
      if (product.is_stepwise()) {
        fill_scales<kStepwise, kTokens>(ring, scale_ring, product.weight, piece.row, product.x,
                                        piece.token, piece.first_step, piece.steps);
      }
    }
    shared.end.load(product, piece.token, piece.row);
    if (sums_rows()) cutlass::arch::NamedBarrier::arrive(zero_point_threads(), kZeroPointBarrier);
  }

  __device__ __forceinline__ void sum(Sum (&sums)[kTokens / 2], int warp) {
    const int admitting_step = max(piece.steps - 1 - arguments.flow.notice, 0);
    const auto admit = [&](int step) {
      if (step == admitting_step) admit_next_kernel();
    };
    await_prior_kernels(false);
    if constexpr (std::is_integral_v<Sum>) {
      if (!sums_rows())
        return sum_plainly<int8_t, int8_t>(sums, ring, stages, warp, piece.steps, admit);
      uint32_t row_sums[4];
      sum_plainly<int8_t, int8_t>(
          sums, ring, stages, warp, piece.steps, admit, [&](TileAddress rows, bool add) {
            multiply<int8_t, int8_t>(rows, TileAddress::of(shared.ones), row_sums, add);
          });
      await_sums<0>(row_sums);
      cutlass::arch::NamedBarrier::sync(zero_point_threads(), kZeroPointBarrier);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const int token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        sums[i] -= shared.end.zeros.rows[token].zero_point * row_sums[i % 4];
      }
    } else {
      with_fp8_types(product.weight, product.x, [&]<class A, class B>() {
        if (product.is_stepwise()) {
          sum_promoted<A, B, kStepwise, 64>(sums, ring, scale_ring, stages, warp, piece.steps,
                                            admit);
        } else {
          sum_promoted<A, B, StepScales::kNone, 64>(sums, ring, scale_ring, stages, warp,
                                                    piece.steps, admit);
        }
      });
    }
  }

  // A line of the tile is a token's.
  __device__ __forceinline__ void stage(const Sum (&sums)[kTokens / 2], int warp) const {
    const int lane = threadIdx.x % kWarpSize, line = arguments.layout.line;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp * kWarpRows + lane / 4 + 8 * half;
      if (row >= piece.rows) break;
      Sum* first = reinterpret_cast<Sum*>(stages.tiles) + lane % 4 * 2 * line + row;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        first[(i / 2 * 8 + i % 2) * line] = sums[i / 2 * 4 + 2 * half + i % 2];
      }
    }
  }

  // For all threads.
  __device__ __forceinline__ void finish(const ClusterSum& cluster) const {
    using Quad = std::conditional_t<std::is_integral_v<Sum>, uint4, float4>;
    constexpr int kLineRuns = kMostRows / kRunLength;
    const RunWriter writer(product.output);
    const int column = threadIdx.x % kLineRuns * kRunLength;
    const int lines = column < piece.rows ? cluster.own_lines() : 0;
    cluster.exchange();
#pragma unroll 1
    for (int line = threadIdx.x / kLineRuns; line < lines; line += blockDim.x / kLineRuns) {
      const int first = (line * arguments.layout.line + column) / thin::kQuad;
      Quad quads[2];
      cluster.sum({first, first + 1}, quads);
      shared.end.finish(product, writer, {piece.token, piece.row},
                        {cluster.first_line() + line, column},
                        bits_as<Pack<Sum, kRunLength>>(quads));
    }
  }
};

// Loads past an edge are slow, so a tile that would cross one moves back. What it then shares with
// its neighbour is stored twice, with the same bits.
__device__ __forceinline__ thin::Piece own_piece(const thin::Grid& grid) {
  thin::Piece piece = grid.piece(blockIdx.x);
  const int rows = min(grid.cut().tile_rows - piece.rows, piece.row) / kRunLength * kRunLength;
  const int tokens = min(grid.cut().tile_tokens - piece.tokens, piece.token);
  piece.row -= rows;
  piece.rows += rows;
  piece.token -= tokens;
  piece.tokens += tokens;
  return piece;
}

template <class Sum, int kTokens>
__global__ void __launch_bounds__((2 * kGroupWarps + kProducerWarps) * kWarpSize,
                                  kTokens > 32 ? 1 : 2)
    few_rows_kernel(const __grid_constant__ FewRowsArguments arguments) {
  using Block = FewRowsBlock<Sum, kTokens>;
  extern __shared__ __align__(1024) char few_rows_shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const int consumer_warps = blockDim.x / kWarpSize - kProducerWarps;
  const int producer = warp - consumer_warps;
  if (producer == 0) arguments.weight.prefetch_map();
  if (producer == 1) arguments.x.prefetch_map();
  const Product& product = arguments.product;
  const thin::Piece piece = own_piece(arguments.grid);
  auto& shared = *reinterpret_cast<FewRowsShared<kTokens>*>(few_rows_shared);
  char* start = few_rows_shared + sizeof(shared);
  Block block{arguments,
              product,
              piece,
              shared,
              {start, arguments.a_bytes, arguments.stage_bytes},
              {start + arguments.scales_offset, arguments.flow.stages},
              {shared.ring, arguments.flow.stages, 1, piece.rank}};
  if (block.sums_rows()) block.fill_ones();
  block.ring.initialize(warp,
                        full_arrivals(product.is_stepwise() ? Block::kStepwise : StepScales::kNone),
                        consumer_warps);
  const ClusterSum cluster(
      {reinterpret_cast<float4*>(start), reinterpret_cast<float4*>(start + arguments.inbox_offset),
       &shared.inbox},
      arguments.grid.cut().cluster, piece.rank, piece.tokens, arguments.layout.line / thin::kQuad);
  if (kTokens <= kTokensOfOwnInbox || producer >= 0) cluster.open();

  if (producer < 0) {
    Sum sums[kTokens / 2];
    block.sum(sums, warp);
    if (kTokens > kTokensOfOwnInbox) cluster.open();
    // The other warps may still be reading the stages.
    asm volatile("bar.sync 1, %0;" ::"r"(consumer_warps * kWarpSize) : "memory");
    block.stage(sums, warp);
  } else {
    if (producer == 0 && cute::elect_one_sync()) block.template load_factor<true>();
    if (producer == 1 && cute::elect_one_sync()) block.template load_factor<false>();
    if (producer == 2) block.load_scales();
    __syncwarp();
    await_prior_kernels();
  }
  block.finish(cluster);
}

}  // namespace

void few_rows_product(const Context& context, const FewRowsParams& params) {
  const auto& [product, cut, flow] = params;
  const int m = product.m(), n = product.n(), k = product.depth;
  require(cut.tile_rows % 8 == 0 && cut.tile_rows <= kMostRows, "a tile that can be loaded");
  require(flow.stages >= 2 && flow.stages <= sm90::kMaxStages, "from 2 to 12 stages");
  const thin::Grid grid({1, m, n, k}, cut, kStepDepth);
  const thin::TileLayout layout(cut);
  const int groups = ceil_div(cut.tile_rows, kGroupRows);
  const int stage_bytes = (cut.tile_rows + cut.tile_tokens) * kBoxBytes;
  // A warpgroup reads 64 rows, though the tile may end sooner.
  const int ring_bytes =
      flow.stages * stage_bytes + std::max(groups * sm90::kSquareBytes - stage_bytes, 0);
  const int tile_bytes = layout.floats * sizeof(float);
  const int inbox_offset =
      cut.tile_tokens <= kTokensOfOwnInbox ? std::max(ring_bytes, tile_bytes) : tile_bytes;
  const int scales_offset =
      std::max<int>(ring_bytes, inbox_offset + layout.inbox_floats * sizeof(float));
  const int scale_bytes =
      product.is_stepwise() * ScaleRing::bytes(StepScales::kColumns, cut.tile_tokens, flow.stages);
  const FewRowsArguments arguments{{product.weight.matrices(), 1, n, k, cut.tile_rows, 1},
                                   {product.x.matrices(), 1, m, k, cut.tile_tokens, 1},
                                   grid,
                                   layout,
                                   product,
                                   flow,
                                   cut.tile_rows * kBoxBytes,
                                   stage_bytes,
                                   inbox_offset,
                                   scales_offset};
  dispatch_value<8, 16, 32, 64, 96, 128, 160, 192>(cut.tile_tokens, [&]<int kTokens>() {
    const LaunchShape shape{grid.blocks(), (groups * kGroupWarps + kProducerWarps) * kWarpSize,
                            int{sizeof(FewRowsShared<kTokens>)} + scales_offset + scale_bytes,
                            cut.cluster};
    if (product.x.layout.type == Type::kInt8) {
      launch<few_rows_kernel<uint32_t, kTokens>>(context, shape, arguments);
    } else {
      launch<few_rows_kernel<float, kTokens>>(context, shape, arguments);
    }
  });
}

}  // namespace hpc::quant::eight
