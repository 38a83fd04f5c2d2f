// Decoding on every card, from any cache.
#pragma once

#include "attention/decode/attend.cuh"
#include "attention/decode/mail.cuh"

namespace hpc::attention::decode {

// A merger that is to wait for more rounds than this polls one place only.
constexpr int kPatientRounds = 4;

// The key head that a hand leaves open is cut into one slice for each hand that does so.
template <class T, int kDepth>
__device__ __forceinline__ void merge_slice(const RowTile& tile, const Shares& shares,
                                            const Mail<T, kDepth>& mail, int hand) {
  const int round = (hand + 1) * shares.length();
  if (round >= shares.total()) return;
  const Place place = shares.place_at(round);
  if (place.start == round) return;
  const int opener = shares.hand_at(place.start);
  const int closer = shares.hand_at(place.start + shares.request(place.batch).cost - 1);
  const int quads = tile.rows * kDepth / 4, length = (quads - 1u) / (closer - opener) + 1;
  const Range slice{(hand - opener) * length, min((hand - opener + 1) * length, quads)};
  if (slice.begin >= slice.end) return;
  if (shares.length() > kPatientRounds) mail.await(hand, slice.begin);
  mail.merge(tile, place, {opener, closer + 1}, slice);
}

template <class T, int kDepth>
__global__ void __maxnreg__(kRegisters<kDepth * sizeof(T)>)
    decode_kernel(const __grid_constant__ Job job) {
  using Layout = Staged<T, kDepth>;
  extern __shared__ __align__(128) char shared[];
  const DecodeShape& shape = job.shape;
  const int hand = blockIdx.x / job.by_row_tiles, tile_index = blockIdx.x - hand * shape.row_tiles;
  const RowTile tile(job, tile_index);
  const Mail<T, kDepth> mail(job, tile_index);
  const int ring_bytes = shape.stages * Layout::kStageBytes;
  char* rings = shared + Layout::kQueryBytes;

  clear_unused_queries<T, kDepth>(shared, tile);
  await_prior_kernels();
  Shares shares(job, tile);
  shares.cut();
  if (hand >= shape.hands) {
    const int hand_blocks = shape.hands * shape.row_tiles;
    store_appended<T>(job, (blockIdx.x - hand_blocks) * blockDim.x + threadIdx.x,
                      (gridDim.x - hand_blocks) * blockDim.x);
#pragma unroll 1
    for (int served = hand - shape.hands; served < shape.hands; served += shape.mergers) {
      merge_slice(tile, shares, mail, served);
    }
    return;
  }

  Stretch own = shares.stretch_of(hand);
  const auto& [share, place, request] = own;
  const Place first = place;
  const bool closes_first = first.start < share.begin && first.start + request.cost <= share.end;
#pragma unroll 1
  while (place.start < share.end) {
    const Place done = place;
    const Range rounds{max(share.begin - place.start, 0),
                       min(share.end - place.start, request.cost)};
    const bool begins = rounds.begin == 0, ends = rounds.end == request.cost;
    attend<T, kDepth>(job, tile, request, place, rounds, shared,
                      rings + threadIdx.x / kWarpSize * ring_bytes);

    shares.leave_head(own);
    __syncthreads();
#pragma unroll 1
    for (unsigned i = 4 * threadIdx.x; i < tile.rows * kDepth; i += 4 * blockDim.x) {
      Quad merged = merge_warps<kDepth>(rings, shape.warps, ring_bytes, i / kDepth, i % kDepth);
      if (begins && ends) {
        merged.store_result<T>(tile, done, i / kDepth, i % kDepth);
      } else {
        mail.send(merged, hand, ends, i / 4);
      }
    }
    __syncthreads();
  }

  if (shape.mergers) return;
  store_appended<T>(job, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  if (closes_first) {
    mail.merge(tile, first, {shares.hand_at(first.start), hand + 1}, {0, tile.rows * kDepth / 4});
  }
}

template <class T>
void decode_as(const Context& context, const DecodeParams& params) {
  const DecodeShape& shape = params.shape;
  dispatch_value<64, 128, 256>(shape.depth, [&]<int kDepth>() {
    const int bytes = ring_block_bytes<T, kDepth>(shape);
    require(shape.shared_bytes == bytes, "a block that the kernel can be");
    launch<decode_kernel<T, kDepth>>(
        context,
        {int64_t{shape.row_tiles} * (shape.hands + shape.mergers), shape.warps * kWarpSize, bytes},
        Job(params));
  });
}

}  // namespace hpc::attention::decode
