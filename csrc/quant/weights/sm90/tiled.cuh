// The kernel for many tokens. Two warpgroups take 64 rows of the weight each, tile after tile, and
// the blocks of a cluster share their loads of the tokens.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cutlass/arch/reg_reconfig.h>

#include "core/launch.cuh"
#include "quant/weights/sm90/main_loop.cuh"
#include "quant/weights/tile_end.cuh"
#include "tile/scheduler.cuh"
#include "tile/split_sum.cuh"

namespace hpc::quant::weights {

constexpr int kGroups = 2, kGroupThreads = kGroupWarps * kWarpSize, kWeightStages = 2;

// INT4 has more widths of tile than the 8-bit codings, so that fewer tokens are padding.
__host__ __device__ constexpr bool takes_bytes(int tokens) { return tokens % 64 == 0; }

// The rings follow.
template <int kTokens>
struct alignas(1024) TiledShared {
  char staged[kGroups][kTokens * kBoxBytes];
  sm90::PipelineBarriers weight, x;
};

struct TiledArguments {
  Rings rings;
  CUtensorMap out;
  Product product;
  TermTable table;
  Scheduler scheduler;  // Its rows are the tokens, and its columns the weight's rows.
  SplitSums splits;
  bool is_plain;  // Whether the sums need only rounding to T, and the copy engine can store them.
};

// A warpgroup's part of a tile, on its way out.
template <class T, int kTokens>
struct GroupStore {
  const TiledArguments& arguments;
  char* staged;
  int warp;

  // Hidden from the compiler, which would keep addresses in registers through the main loop.
  static __device__ __forceinline__ unsigned thread_in_group() {
    unsigned thread = threadIdx.x;
    sm80::compute_now(thread);
    return thread % kGroupThreads;
  }

  static __device__ __forceinline__ int upper() {
    const unsigned thread = thread_in_group();
    return thread / kWarpSize * kWarpRows + thread % kWarpSize / 4;
  }

  __device__ __forceinline__ void meet() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp / kGroupWarps), "n"(kGroupThreads) : "memory");
  }

  __device__ __forceinline__ void plain(const float (&sums)[kTokens / 2], int token,
                                        int row) const {
    const int thread = thread_in_group(), lane = thread % kWarpSize;
    const bool leads = thread == 0;
    const int chunk = (warp % kGroupWarps * 2 + lane / 8 % 2) ^ lane % 8;
    char* line = staged + (lane / 16 * 8 + lane % 8) * kBoxBytes + chunk * 16;
    if (leads) cute::tma_store_wait<0>();
    meet();
#pragma unroll
    for (int i = 0; i < kTokens / 16; ++i) {
      const auto pair = [&](int j) { return pack_pair<T>(sums[8 * i + j], sums[8 * i + j + 1]); };
      asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       sm80::shared_address(line + 16 * i * kBoxBytes)),
                   "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6))
                   : "memory");
    }
    cute::tma_store_fence();
    meet();
    if (leads) {
      cute::SM90_TMA_STORE_3D::copy(&arguments.out, staged, row, token, 0);
      cute::tma_store_arrive();
    }
  }

  __device__ __forceinline__ void general(const float (&sums)[kTokens / 2], int token,
                                          int row) const {
    constexpr int kLines = 32, kLine = kSquareSide + thin::kQuad;
    constexpr int kLineRuns = kSquareSide / kRunLength;
    static_assert(kLines * kLine * sizeof(float) <= kTokens * kBoxBytes);
    const ProductSize& size = arguments.product.shape.size;
    const RunWriter writer(arguments.product.output);
    const int thread = thread_in_group(), column = thread % kLineRuns * kRunLength;
    float* tile = reinterpret_cast<float*>(staged);
#pragma unroll 1
    for (int first = 0; first < kTokens; first += kLines) {
      meet();
#pragma unroll
      for (int part = 0; part < kTokens; part += kLines) {
        if (part != first) continue;
        if (part + kLines <= kTokens) {
          stage_sums<kLines>(tile, kLine, sums + part / 2, upper(), INT_MAX);
        } else {
          stage_sums<kTokens % kLines>(tile, kLine, sums + part / 2, upper(), INT_MAX);
        }
      }
      meet();
      const int left = min(size.m - token, kTokens) - first;
      const int lines = row + column < size.n ? min(left, kLines) : 0;
#pragma unroll 1
      for (int line = thread / kLineRuns; line < lines; line += kGroupThreads / kLineRuns) {
        const auto* quads = reinterpret_cast<const float4*>(tile + line * kLine + column);
        write_run(writer, size.n, token + first + line, row + column, {quads[0], quads[1]});
      }
    }
  }
};

template <class T, int kTokens>
__global__ void __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    tiled_kernel(const __grid_constant__ TiledArguments arguments) {
  constexpr int kConsumerWarps = kGroups * kGroupWarps;
  extern __shared__ __align__(1024) char tiled_shared[];
  const auto& [rings, out, product, table, scheduler, splits, is_plain] = arguments;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const int producer = warp - kConsumerWarps;
  if (producer == 0) rings.weight.prefetch_map();
  if (producer == 1) rings.x.prefetch_map();
  // Through a shuffle, or ptxas reads a slow special register for it in each trip of the main loop.
  const uint32_t address = __shfl_sync(kFullWarp, sm80::shared_address(tiled_shared), 0);
  auto& shared = *static_cast<TiledShared<kTokens>*>(__cvta_shared_to_generic(address));
  char* memory = reinterpret_cast<char*>(&shared + 1);
  const Seat seat = scheduler.seat_of(blockIdx.x);
  Pipeline weight_ring(shared.weight, kWeightStages, 1, seat.rank);
  Pipeline x_ring(shared.x, scheduler.tiling().stages, scheduler.cluster_size());
  weight_ring.prepare(warp - 2, 1, kConsumerWarps);
  x_ring.initialize(warp, 1, kConsumerWarps);
  // Worked out in each role, or ptxas spills it.
  const auto first_unit = [&] {
    int block = blockIdx.x;
    sm80::compute_now(block);
    return scheduler.first_unit(block);
  };
  const Format format = takes_bytes(kTokens) ? product.shape.format : Format::kInt4;
  const auto course = [&](const Work& work) {
    return Course{work.first_step, work.steps, 1, line_shift(format)};
  };

  if (producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    int unit = first_unit();
    if (producer == 0 && cute::elect_one_sync()) {
      Work work = scheduler.work(unit, seat);
      rings.prefetch_weight(course(work), work.column, kWeightStages);
      await_prior_kernels();
      for (; work.steps; work = scheduler.next(unit, seat)) {
        rings.feed_weight(weight_ring, memory, course(work), work.column, false);
      }
    }
    if (producer == 1 && cute::elect_one_sync()) {
      const sm90::Share share{seat.rank,
                              static_cast<uint16_t>((1 << scheduler.cluster_size()) - 1)};
      Work work = scheduler.work(unit, seat);
      await_prior_kernels();
      for (; work.steps; work = scheduler.next(unit, seat)) {
        rings.template feed_x<kTokens, 1>(x_ring, memory, course(work), work.row, share);
      }
      x_ring.retire();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    const int group = warp / kGroupWarps;
    const GroupStore<T, kTokens> store{arguments, shared.staged[group], warp};
    MainLoop<T, kTokens, 1> loop(rings, weight_ring, x_ring, memory, 0, warp * kWarpRows);
    int unit = first_unit();
    Work work = scheduler.work(unit, seat);
    const auto first_terms = [&] {
      const int upper = work.column + group * kSquareSide + store.upper();
      return TermStream<1>(table, course(work), 0, upper, table.is_fine());
    };
    const int middle = 8 * (format == Format::kInt4);
    auto terms = first_terms();
    terms.prefetch();
    await_prior_kernels();
    terms.request(0, middle);
    while (work.steps) {
      float sums[kTokens / 2];
      start_sums(sums, product, work.column + group * kSquareSide + store.upper(),
                 work.partial < 0);
      with_coding(format, [&]<Coding kCoding>() {
        if constexpr (takes_bytes(kTokens) || kCoding == Coding::kInt4) {
          loop.template scale_weights<kCoding>(sums, terms, format, course(work).units(),
                                               [](int) {});
        }
      });
      // Worked out again, for want of registers.
      sm80::compute_now(unit);
      const Work done = scheduler.work(unit, seat);
      if (done.gathered >= 0) {
        splits.gather(sums, done.gathered * kConsumerWarps + warp,
                      scheduler.part_stride() * kConsumerWarps, scheduler.tiling().splits - 1);
      }
      work = scheduler.next(unit, seat);
      terms = first_terms();
      terms.request(0, middle);
      const int row = done.column + group * kSquareSide;
      if (done.partial >= 0) {
        splits.publish(sums, done.partial * kConsumerWarps + warp);
      } else {
        is_plain ? store.plain(sums, done.row, row) : store.general(sums, done.row, row);
      }
    }
    cute::tma_store_wait<0>();
  }
}

template <class T>
void tiled_product(const Context& context, const TiledParams& params) {
  const auto& [product, tiling, partials] = params;
  const ProductSize& size = product.shape.size;
  const Output& output = product.output;
  require(tiling.tile_n == kGroups * kSquareSide && tiling.cluster_m == 1, "tiles of 128 rows");
  require(takes_bytes(tiling.tile_m) || product.shape.format == Format::kInt4, "a width for bytes");
  require(tiling.splits <= SplitSums::kMaxParts + 1, "a sum in at most 33 parts");
  const int partial_tiles = tiling.split_patches * (tiling.splits - 1) * tiling.cluster_n;
  const bool is_plain = output.type == (std::is_same_v<T, bf16> ? Type::kBf16 : Type::kFp16) &&
                        output.activation == Activation::kNone && size.n % kPackSize<T> == 0;
  const int step_depth = kUnitDepth << line_shift(product.shape.format);
  const TiledArguments arguments{
      {product, tiling.tile_n, tiling.tile_m, 1, 1, kWeightStages, tiling.stages, tiling.cluster_n},
      is_plain ? tensor_map({output.out, {size.n, 0, true}}, sizeof(T), 1, size.m, size.n,
                            std::min(tiling.tile_m, size.m))
               : CUtensorMap{},
      product,
      TermTable(product),
      {size, tiling, step_depth},
      {partials, partial_tiles * kGroups * kGroupWarps, kWarpRows * tiling.tile_m},
      is_plain};
  dispatch_value<128, 144, 160, 176, 192, 208, 224, 240, 256>(tiling.tile_m, [&]<int kTokens>() {
    launch<tiled_kernel<T, kTokens>>(
        context,
        {params.tiling.clusters * params.tiling.cluster_n, (kGroups + 1) * kGroupThreads,
         int{sizeof(TiledShared<kTokens>)} + arguments.rings.bytes, params.tiling.cluster_n},
        arguments);
  });
}

}  // namespace hpc::quant::weights
