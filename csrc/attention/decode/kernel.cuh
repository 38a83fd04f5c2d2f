// Decoding, on every card. The warps of a block share a tile of rows and take its keys in turns,
// each through a ring of stages of its own, so that they meet only at the ends of a key head.
#pragma once

#include "attention/decode/mail.cuh"
#include "attention/decode/products.cuh"
#include "core/launch.cuh"

namespace hpc::attention::decode {

constexpr int kMaxWarps = 8;
// A merger that is to wait for more rounds than this polls one place only.
constexpr int kPatientRounds = 4;
// A multiprocessor then holds 16, 12 or 8 warps.
template <int kRowBytes>
constexpr int kRegisters = kRowBytes == 128   ? 128
                           : kRowBytes == 256 ? 168
                                              : 255;

__device__ __forceinline__ void await_oldest_stage(int stages) {
  stages == 2   ? sm80::await_copy_groups<1>()
  : stages == 3 ? sm80::await_copy_groups<2>()
                : sm80::await_copy_groups<3>();
}

template <class T, int kDepth>
__device__ __forceinline__ void load_queries(char* target, const DecodeCall& call,
                                             const RowTile& tile, const Place& place) {
  using Layout = Staged<T, kDepth>;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < tile.rows * Layout::kPacks; i += blockDim.x) {
    const int row = i / Layout::kPacks, column = i % Layout::kPacks * kPackSize<T>;
    const T* source = call.q.row<T>(place.batch, tile.head(place.head, row), tile.query(row));
    sm80::copy_pack(sm80::shared_address(target) + row * Layout::kPitch + column * sizeof(T),
                    source + column, column < call.size.depth);
  }
}

// For the whole block. Each warp leaves its part of these rounds at the start of its ring.
template <class T, int kDepth>
__device__ __forceinline__ void attend(const Job& job, const RowTile& tile, const Request& request,
                                       const Place& place, Range rounds, char* queries,
                                       char* ring) {
  using Layout = Staged<T, kDepth>;
  const DecodeCall& call = job.call;
  const int stages = job.shape.stages, stride = job.shape.warps * kStepKeys;
  const auto [begin, end] = request.keys(job, rounds);
  const int first_key = begin + threadIdx.x / kWarpSize * kStepKeys;
  StepLoader<T, kDepth> loader(job, place.batch, place.head, request.cached,
                               {request.seen.begin, end}, first_key, stride);

  Range seen[2];
  tile.find_keys_seen(seen, request.sequence);
  float sums[kDepth / 2] = {};
  RunningSoftmax softmax = empty_softmax();

  // The first turns only fill the ring: one copy of the loader is less code to fetch.
  const int opening_key = first_key - (stages - 1) * stride;
  int stage = 0;
#pragma unroll 1
  for (int key = opening_key; key < end || key <= first_key; key += stride) {
    loader.load_next(ring + stage * Layout::kStageBytes);
    if (key == opening_key) load_queries<T, kDepth>(queries, call, tile, place);
    sm80::close_copy_group();
    stage = stage + 1 == stages ? 0 : stage + 1;
    if (key < first_key) continue;
    await_oldest_stage(stages);
    // The first group has the queries too, which all warps have loaded together.
    if (key == first_key) __syncthreads();
    if (key >= end) break;
    __syncwarp();

    const char* keys = ring + stage * Layout::kStageBytes;
    float scores[kStepScores];
    Products<T, kDepth>::score(scores, queries, keys, tile.rows);
    scale_and_cap<T>(scores, call.scoring);
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) {
      const int own = key + lane_column() + column_of(i);
      if (!holds(seen[half_of(i)], own)) scores[i] = -INFINITY;
    }
    if (softmax.weigh<false>(scores, kLog2E)) softmax.correct(sums);
    Products<T, kDepth>::add_values(sums, scores, keys + Layout::kSideBytes, tile.rows);
    __syncwarp();
  }
  store_warp_part<kDepth>(reinterpret_cast<float*>(ring), sums, softmax, tile.rows);
}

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

  // Unused rows of queries stay zero: the softmax's roundings depend on all rows of a warp.
#pragma unroll 1
  for (int i = tile.rows * Layout::kPitch + threadIdx.x * sm80::kPackBytes; i < Layout::kQueryBytes;
       i += blockDim.x * sm80::kPackBytes) {
    *reinterpret_cast<uint4*>(shared + i) = {};
  }

  await_prior_kernels();
  Shares shares(job, tile);
  shares.cut();
  if (hand >= shape.hands) {
    const int hand_blocks = shape.hands * shape.row_tiles;
    store_appended<T>(job, (blockIdx.x - hand_blocks) * blockDim.x + threadIdx.x, (gridDim.x - hand_blocks) * blockDim.x);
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
    using Layout = Staged<T, kDepth>;
    const int bytes = Layout::kQueryBytes + shape.warps * shape.stages * Layout::kStageBytes;
    require(shape.warps <= kMaxWarps && shape.stages >= 2 && shape.stages <= 4 &&
                shape.shared_bytes == bytes,
            "a block that the kernel can be");
    launch<decode_kernel<T, kDepth>>(
        context,
        {int64_t{shape.row_tiles} * (shape.hands + shape.mergers), shape.warps * kWarpSize, bytes},
        Job(params));
  });
}

}  // namespace hpc::attention::decode
