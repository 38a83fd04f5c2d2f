// Decoding, on every card. The warps of a block share a tile of rows and take its keys in turns, each
// through a ring of stages of its own, so that they meet only at the ends of a key head.
#pragma once

#include "attention/decode/parts.cuh"
#include "attention/decode/products.cuh"
#include "core/launch.cuh"

namespace hpc::attention::decode {

constexpr int kMaxWarps = 8;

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
__device__ __forceinline__ void attend(const Job& job, const RowTile& tile,
                                       const Request& request, const Place& place, Range rounds,
                                       char* queries, char* ring) {
  using Layout = Staged<T, kDepth>;
  const DecodeCall& call = job.call;
  const int stages = job.shape.stages, stride = job.shape.warps * kStepKeys;
  const int first_key =
      request.first_key() + rounds.begin * stride + threadIdx.x / kWarpSize * kStepKeys;
  const int end = min(request.first_key() + rounds.end * stride, request.seen.end);
  StepLoader<T, kDepth> loader(job, place.batch, place.head,
                               request.sequence.keys - call.appended.count,
                               {request.seen.begin, end}, first_key, stride);

  Range seen[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = tile.query(lane_row() + 8 * half);
    seen[half] = request.sequence.keys_seen(call.scoring.band, query, query);
  }
  float sums[kDepth / 2] = {}, nothing[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  RunningSoftmax softmax;
  softmax.weigh<true>(nothing, kLog2E);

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
      if (own < seen[half_of(i)].begin || own >= seen[half_of(i)].end) scores[i] = -INFINITY;
    }
    if (softmax.weigh<false>(scores, kLog2E)) softmax.correct(sums);
    Products<T, kDepth>::add_values(sums, scores, keys + Layout::kSideBytes, tile.rows);
    __syncwarp();
  }
  store_warp_part<kDepth>(reinterpret_cast<float*>(ring), sums, softmax, tile.rows);
}

// Deals the tile's rows to the block's threads, four columns at a time.
template <int kDepth, class Body>
__device__ __forceinline__ void for_each_quad(const RowTile& tile, int depth, Body body) {
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < tile.rows * kDepth; i += 4 * blockDim.x) {
    if (i % kDepth < depth) body(i / kDepth, i % kDepth);
  }
}

template <class T, int kDepth>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    decode_kernel(const __grid_constant__ Job job) {
  using Layout = Staged<T, kDepth>;
  extern __shared__ __align__(128) char shared[];
  const DecodeCall& call = job.call;
  const DecodeShape& shape = job.shape;
  const int hand = blockIdx.x / job.by_row_tiles, tile_index = blockIdx.x - hand * shape.row_tiles;
  const RowTile tile(job, tile_index);
  const BlockParts<kDepth> parts(job, tile, tile_index);
  const int ring_bytes = shape.stages * Layout::kStageBytes;
  char* rings = shared + Layout::kQueryBytes;
  const auto store_result = [&](Merged& merged, const Place& place, int row, int column) {
    merged.store_result<T>(call, place.batch, tile.head(place.head, row), tile.query(row), column);
  };

  // Unused rows of queries stay zero: the softmax's roundings depend on all rows of a warp.
#pragma unroll 1
  for (int i = tile.rows * Layout::kPitch + threadIdx.x * sm80::kPackBytes; i < Layout::kQueryBytes;
       i += blockDim.x * sm80::kPackBytes) {
    *reinterpret_cast<uint4*>(shared + i) = {};
  }
  const Mail<kDepth> mail(job, tile, tile_index);
  const bool by_mail = shape.variant & 1;
  if (shape.variant & 2) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < sizeof(job) / 4; i += 8) bits |= reinterpret_cast<const uint32_t*>(&job)[i];
    if (bits == 0) __nanosleep(1);
  }
  await_prior_kernels();
  const Shares shares(job, tile);
  const Range share = shares.of(hand);
  const Place first = share.begin < share.end ? shares.place_at(share.begin) : Place{0, 0, INT_MAX};
  bool closes_first = false;
#pragma unroll 1
  for (Place place = first; place.start < share.end;) {
    const Request request = shares.request(place.batch);
    const Range rounds{max(share.begin - place.start, 0),
                       min(share.end - place.start, request.cost)};
    attend<T, kDepth>(job, tile, request, place, rounds, shared,
                      rings + threadIdx.x / kWarpSize * ring_bytes);
    __syncthreads();

    const bool begins = rounds.begin == 0, ends = rounds.end == request.cost;
    for_each_quad<kDepth>(tile, call.size.value_depth, [&](int row, int column) {
      Merged merged;
      merged.add<kDepth, 4>(shape.warps, column, [&](int warp) {
        return reinterpret_cast<float*>(rings + warp * ring_bytes) + row * kPartPitch<kDepth>;
      });
      if (begins && ends) return store_result(merged, place, row, column);
      if (by_mail) return mail.send(merged, hand, ends, row, column);
      merged.store_part<kDepth>(parts.row(hand, ends, row), column);
    });
    __syncthreads();
    if (!ends && !by_mail) parts.publish(hand);
    closes_first |= ends && !begins;

    place.start += request.cost;
    if (++place.head == call.size.kv_heads) place.head = 0, ++place.batch;
  }
  store_appended<T>(job);
  if (!closes_first) return;

  const int opener = shares.hand_at(first.start);
  if (by_mail) {
    return for_each_quad<kDepth>(tile, call.size.value_depth, [&](int row, int column) {
      Merged merged = mail.template gather<kDepth == 64 ? 8 : 12>(opener, hand, row, column);
      store_result(merged, first, row, column);
    });
  }
  parts.await({opener, hand});
  for_each_quad<kDepth>(tile, call.size.value_depth, [&](int row, int column) {
    Merged merged;
    merged.add<kDepth, 16>(hand - opener + 1, column, [&](int part) {
      return parts.row(opener + part, opener + part == hand, row);
    });
    store_result(merged, first, row, column);
  });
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
        context, {int64_t{shape.row_tiles} * shape.hands, shape.warps * kWarpSize, bytes}, Job(params));
  });
}

}  // namespace hpc::attention::decode
