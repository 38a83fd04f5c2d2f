// The kernel for up to 128 tokens a tile. A block streams one range of K for some rows of the
// weight, and the blocks of a cluster add up their ranges.
#pragma once

#include "core/launch.cuh"
#include "quant/weights/sm90/main_loop.cuh"
#include "quant/weights/tile_end.cuh"

namespace hpc::quant::weights {

constexpr int kProducerWarps = 2;
// Up to this many tokens, the inbox has memory of its own, and can be open from the start.
constexpr int kTokensOfOwnInbox = 32;

// As many warpgroups as have registers enough.
constexpr int most_threads(int tokens, int scaled_parts) {
  const int sums = tokens / 2 * (1 + scaled_parts);
  return ((sums > 32 ? 2 : 4) * kGroupWarps + kProducerWarps) * kWarpSize;
}

// Of the tokens, in a stage.
constexpr int squares(int scaled_parts) { return scaled_parts ? 2 : 1; }

// The rings follow, and the finished tiles then take their place.
struct alignas(1024) StreamedBarriers {
  sm90::PipelineBarriers weight, x;
  uint64_t inbox;
};

struct StreamedArguments {
  Rings rings;
  SplitProduct split;
  TermTable table;
  Flow flow;
  int inbox_offset;
};

template <class T, int kTokens, int kScaledParts>
__global__ void __launch_bounds__(most_threads(kTokens, kScaledParts), 1)
    streamed_kernel(const __grid_constant__ StreamedArguments arguments) {
  extern __shared__ __align__(1024) char streamed_shared[];
  const auto& [rings, split, table, flow, inbox_offset] = arguments;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const int consumer_warps = blockDim.x / kWarpSize - kProducerWarps;
  const int producer = warp - consumer_warps;
  if (producer == 0) rings.weight.prefetch_map();
  if (producer == 1) rings.x.prefetch_map();
  const thin::Piece piece = split.piece();
  const Format format = split.product.shape.format;
  const Course course{piece.first_step, piece.steps, split.turns, line_shift(format)};
  auto& barriers = *reinterpret_cast<StreamedBarriers*>(streamed_shared);
  char* memory = streamed_shared + sizeof(barriers);
  auto* tiles = reinterpret_cast<float4*>(memory);
  Pipeline weight_ring(barriers.weight, flow.weight_stages, 1, piece.rank);
  Pipeline x_ring(barriers.x, flow.x_stages, 1, piece.rank);
  weight_ring.prepare(warp - 2, 1, consumer_warps);
  x_ring.initialize(warp, 1, consumer_warps);
  const ClusterSum cluster(
      {tiles, reinterpret_cast<float4*>(memory + inbox_offset), &barriers.inbox},
      split.grid.cut().cluster, piece.rank, piece.tokens, split.line_quads());
  if (kTokens <= kTokensOfOwnInbox || producer >= 0) cluster.open();

  if (producer < 0) {
    const int group = warp / kGroupWarps, turn = group & (split.turns - 1);
    const int first_row =
        ((group >> (__ffs(split.turns) - 1)) * kGroupWarps + warp % kGroupWarps) * kWarpRows;
    const int upper = first_row + threadIdx.x % kWarpSize / 4;
    const bool is_fine = kScaledParts ? kScaledParts > 1 : table.is_fine();
    MainLoop<T, kTokens, squares(kScaledParts)> loop(rings, weight_ring, x_ring, memory, turn,
                                                     first_row);
    TermStream<kTokens <= 16 ? 2 : 1> terms(table, course, turn, piece.row + upper, is_fine);
    terms.prefetch();
    const int admitting_unit = max(course.units() - 1 - flow.notice, 0) & ~1;
    const auto admit = [&](int unit) {
      if (unit == admitting_unit) admit_next_kernel();
    };
    await_prior_kernels(false);
    terms.request(0, 8 * (format == Format::kInt4));
    float sums[kTokens / 2];
    start_sums(sums, split.product, piece.row + upper, turn == 0 && piece.rank == 0);
    with_coding(format, [&]<Coding kCoding>() {
      if constexpr (kScaledParts > 0) {
        const Relay relay(group, kTokens > 32 && consumer_warps == 2 * kGroupWarps);
        loop.template scale_sums<kCoding, kScaledParts>(sums, terms, format, course.units(), relay,
                                                        admit);
        relay.end();
      } else {
        loop.template scale_weights<kCoding>(sums, terms, format, course.units(), admit);
      }
    });
    if (kTokens > kTokensOfOwnInbox) cluster.open();
    // The other warps may still be reading the rings.
    asm volatile("bar.sync 1, %0;" ::"r"(consumer_warps * kWarpSize) : "memory");
    stage_sums<kTokens>(reinterpret_cast<float*>(tiles) + turn * split.layout.floats,
                        split.layout.line, sums, upper, piece.rows);
  } else {
    constexpr int kSquares = squares(kScaledParts);
    const int ordered = min(flow.ordered, course.steps);
    const Course rest = course.part(ordered, course.steps - ordered);
    if (producer == 0 && cute::elect_one_sync()) {
      // Of the blocks that share these rows, one asks for them.
      rings.prefetch_weight(course, piece.row, piece.token ? 0 : flow.prefetched);
      await_prior_kernels(false);
      // The copy engine works in order, and the first tokens must not wait behind a full ring.
#pragma unroll 1
      for (int step = 0; step < ordered; ++step) {
        rings.feed_weight(weight_ring, memory, course.part(step, 1), piece.row, flow.evicts);
        rings.template feed_x<kTokens, kSquares>(x_ring, memory, course.part(step, 1), piece.token);
      }
      rings.feed_weight(weight_ring, memory, rest, piece.row, flow.evicts);
    }
    if (producer == 1 && cute::elect_one_sync()) {
#pragma unroll 1
      for (int i = 0; i < (2 / kSquares * ordered << course.shift); ++i) x_ring.advance();
      await_prior_kernels(false);
      rings.template feed_x<kTokens, kSquares>(x_ring, memory, rest, piece.token);
    }
    __syncwarp();
    await_prior_kernels();
  }
  split.finish(piece, cluster, tiles);
}

template <class T>
void streamed_product(const Context& context, const StreamedParams& params) {
  const auto& [product, plan, scaled_parts, flow] = params;
  const auto& [cut, turns] = plan;
  const Rings rings(product, cut.tile_rows, cut.tile_tokens, squares(scaled_parts), turns,
                    flow.weight_stages, flow.x_stages);
  const SplitProduct split(product, plan, turns * kUnitDepth << line_shift(product.shape.format));
  const int inbox_offset =
      std::max(cut.tile_tokens <= kTokensOfOwnInbox ? rings.bytes : 0, split.tiles_bytes());
  const StreamedArguments arguments{rings, split, TermTable(product), flow, inbox_offset};
  require(scaled_parts != 1 || !arguments.table.is_fine(), "scales that hold for a whole unit");
  const int warps = ceil_div(cut.tile_rows, kSquareSide) * turns * kGroupWarps + kProducerWarps;
  const int bytes = std::max(rings.bytes, inbox_offset + split.inbox_bytes());
  const LaunchShape shape{split.grid.blocks(), warps * kWarpSize,
                          int{sizeof(StreamedBarriers)} + bytes, cut.cluster};
  const auto start = [&]<int kScaledParts, int... kChoices>() {
    dispatch_value<kChoices...>(params.split.cut.tile_tokens, [&]<int kTokens>() {
      launch<streamed_kernel<T, kTokens, kScaledParts>>(context, shape, arguments);
    });
  };
  if (scaled_parts == 1) return start.template operator()<1, 8, 16, 32, 64>();
  if (scaled_parts == kUnitRuns) return start.template operator()<kUnitRuns, 8, 16>();
  start.template operator()<0, 64, 96, 128>();
}

}  // namespace hpc::quant::weights
