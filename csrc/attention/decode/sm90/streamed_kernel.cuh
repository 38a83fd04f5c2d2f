// Decoding on Hopper, for 16-bit caches whose rows follow each other. The copy engine streams the
// hand's share through one ring, and each warp but the feeders takes a step of every round.
#pragma once

#include "attention/decode/mail.cuh"
#include "attention/decode/products.cuh"
#include "attention/decode/sm90/feeder.cuh"

namespace hpc::attention::decode {

template <int kDepth>
constexpr int kMostStreamWarps = kDepth == 256 ? 4 : 8;

// Attends to the rounds of one key head, from the one that the ring is at. Returns with the last
// still held, and the warps' parts in it.
template <class T, int kDepth>
__device__ __forceinline__ void attend_streamed(const StreamJob& job, const RowTile& tile,
                                                Ring& ring, Notice& notice) {
  using Product = Products<T, kDepth>;
  const DecodeCall& call = job.call;
  const RingLayout& layout = job.ring;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int k_line = lane % 8 * layout.chunk_pitch[0] +
                     (2 * warp + lane / 16) * layout.row_bytes[0] + lane / 8 % 2 * 16;
  const int v_line = layout.values + lane % 8 * layout.chunk_pitch[1] +
                     (2 * warp + lane / 8 % 2) * layout.row_bytes[1] + lane / 16 * 16;
  const int own_key = lane_column() * layout.chunk_keys + 2 * warp;

  sm80::Fragment queries[kDepth / 16];
  const uint32_t q_line = sm80::shared_address(ring.stage()) + layout.queries +
                          min(lane % 16, tile.rows - 1) * Product::kPitch + lane / 16 * 16;
#pragma unroll
  for (int i = 0; i < kDepth / 16; ++i) queries[i] = sm80::load_matrices<false>(q_line + 32 * i);
  const Sequence sequence{0, 0, call.size.queries, 0, notice.keys};
  Range seen[2];
  tile.find_keys_seen(seen, sequence);
  float sums[kDepth / 2] = {};
  RunningSoftmax softmax = empty_softmax();

#pragma unroll 1
  for (;;) {
    const uint32_t stage = sm80::shared_address(ring.stage());
    float scores[kStepScores];
    Product::score_lines(
        scores, [&](int i) { return queries[i]; }, stage + k_line, call.size.depth);
    scale_and_cap<T>(scores, call.scoring);
    // Rows that were not copied hold anything, and so may the slots before a window.
    uint32_t kept[2] = {};
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) {
      const int key = notice.key + own_key + i % 2 * layout.chunk_keys + i / 4;
      if (!holds(seen[half_of(i)], key)) scores[i] = -INFINITY;
      if (holds(notice.seen, key)) kept[i / 4] |= 0xffffu << i % 2 * 16;
    }
    if (softmax.weigh<false>(scores, kLog2E)) softmax.correct(sums);
    Product::add_lines(sums, scores, stage + v_line, kept);
    if (notice.flags & Notice::kCloses) break;
    ring.release();
    const Notice& next = ring.await_notice();
    notice.flags = next.flags, notice.key = next.key;
  }

  const auto meet = [&] { asm volatile("bar.sync 1, %0;" ::"r"(job.threads()) : "memory"); };
  meet();
  float* part = reinterpret_cast<float*>(ring.stage()) + warp * tile.rows * kPartPitch<kDepth>;
  store_warp_part<kDepth>(part, sums, softmax, tile.rows);
  meet();
}

template <class T, int kDepth>
__global__ void __launch_bounds__((kMostStreamWarps<kDepth> + kMaxStages) * kWarpSize, 1)
    streamed_kernel(const __grid_constant__ StreamJob job) {
  extern __shared__ __align__(128) char shared[];
  const DecodeShape& shape = job.shape;
  const int hand = blockIdx.x / job.by_row_tiles, tile_index = blockIdx.x - hand * shape.row_tiles;
  const RowTile tile(job, tile_index);
  Ring ring(job, shared);
  ring.prepare();
  __syncthreads();

  if (__shfl_sync(kFullWarp, threadIdx.x, 0) >= job.threads()) {
    Feeder<T, kDepth>(job, tile, hand, shared).run();
    const unsigned threads = blockDim.x - job.threads();
    store_appended<T>(job, blockIdx.x * threads + threadIdx.x - job.threads(), gridDim.x * threads);
    return;
  }

  const Mail<T, kDepth> mail(job, tile_index);
  await_prior_kernels();
  Place shared_head{};
  int opener = hand;
#pragma unroll 1
  for (;;) {
    Notice notice = ring.await_notice();
    if (notice.flags & Notice::kHasRound) {
      attend_streamed<T, kDepth>(job, tile, ring, notice);
      const Place place{notice.batch, notice.head};
      const bool begins = !(notice.flags & Notice::kBegunBefore);
      const bool ends = !(notice.flags & Notice::kGoesOn);
      const int part_bytes = tile.rows * kPartPitch<kDepth> * sizeof(float);
#pragma unroll 1
      for (unsigned i = 4 * threadIdx.x; i < tile.rows * kDepth; i += 4 * job.threads()) {
        Quad merged =
            merge_warps<kDepth>(ring.stage(), shape.warps, part_bytes, i / kDepth, i % kDepth);
        if (begins && ends) {
          merged.store_result<T>(tile, place, i / kDepth, i % kDepth);
        } else {
          mail.send(merged, hand, ends, i / 4);
        }
      }
      if (ends && !begins) shared_head = place, opener = notice.opener;
    }
    if (notice.flags & Notice::kIsLast) break;
    ring.release();
  }

  if (opener != hand) {
    mail.merge(tile, shared_head, {opener, hand + 1}, {0, tile.rows * kDepth / 4});
  }
}

template <class T, int kDepth>
RingLayout ring_layout(const Job& job) {
  const AttentionSize& size = job.call.size;
  const DecodeShape& shape = job.shape;
  const int rows = std::min(job.group * size.queries, kTileRows);
  RingLayout ring{2 * shape.warps,
                  {size.depth * int{sizeof(T)}, size.value_depth * int{sizeof(T)}}};
  for (int side : {0, 1}) {
    ring.chunk_pitch[side] = ring.chunk_keys * ring.row_bytes[side] + sm80::kPackBytes;
  }
  ring.values = kChunks * ring.chunk_pitch[0];
  ring.queries = ring.values + kChunks * ring.chunk_pitch[1];
  ring.stage_bytes = std::max<int>(ring.queries + rows * Staged<T, kDepth>::kPitch,
                                   shape.warps * rows * kPartPitch<kDepth> * sizeof(float));
  ring.lengths = sizeof(RingHead) + shape.stages * ring.stage_bytes;
  ring.bytes = ring.lengths + size.batch * sizeof(int);
  return ring;
}

template <class T>
void decode_streamed_as(const Context& context, const DecodeParams& params) {
  const DecodeShape& shape = params.shape;
  dispatch_value<64, 128, 256>(shape.depth, [&]<int kDepth>() {
    constexpr auto kKernel = streamed_kernel<T, kDepth>;
    const Job job(params);
    const RingLayout ring = ring_layout<T, kDepth>(job);
    require(kMostStreamWarps<kDepth> % shape.warps == 0 && shape.stages <= kMaxStages &&
                shape.shared_bytes >= ring.bytes,
            "a block that the kernel can be");
    launch<kKernel>(context,
                    {int64_t{shape.row_tiles} * shape.hands,
                     (shape.warps + shape.stages) * kWarpSize, shape.shared_bytes},
                    StreamJob{job, ring});
  });
}

}  // namespace hpc::attention::decode
