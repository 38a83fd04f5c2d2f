// Decoding, on every card. The warps of a block share a tile of rows and take its keys in turns,
// each through a ring of stages of its own, so that they meet only at the ends of a key head.
#pragma once

#include "attention/decode/mail.cuh"
#include "attention/decode/products.cuh"
#include "attention/decode/scout.cuh"
#include "attention/decode/team.cuh"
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
  stages == 1 ? sm80::await_copy_groups<0>() : stages == 2   ? sm80::await_copy_groups<1>()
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
template <class T, int kDepth, class Pace>
__device__ __forceinline__ bool attend(const Job& job, const RowTile& tile, const Request& request,
                                       const Place& place, Range rounds, char* queries,
                                       char* ring, Pace pace) {
  using Layout = Staged<T, kDepth>;
  const DecodeCall& call = job.call;
  const int stages = job.shape.stages, stride = job.shape.warps * kStepKeys;
  const auto [begin, end] = request.keys(job, rounds);
  const int first_key = begin + threadIdx.x / kWarpSize * kStepKeys;
  StepLoader<T, kDepth> loader(job, place.batch, place.head, request.cached,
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

  pace.open();
  loader.start();
  // The first turns only fill the ring: one copy of the loader is less code to fetch.
  const int opening_key = first_key - (stages - 1) * stride;
  int stage = 0, loaded = place.start + rounds.begin;
#pragma unroll 1
  for (int key = opening_key; key < end || key <= first_key; key += stride) {
    loader.load_next(ring + stage * Layout::kStageBytes);
    if (key == opening_key) load_queries<T, kDepth>(queries, call, tile, place);
    sm80::close_copy_group();
    stage = stage + 1 == stages ? 0 : stage + 1;
    ++loaded;
    if (key == opening_key) stamp(job, 8);
    if (key < first_key) continue;
    pace.reach(loaded);
    await_oldest_stage(stages);
    // The first group has the queries too, which all warps have loaded together.
    if (key == first_key && !pace.meet()) return false;
    if (key == first_key) stamp(job, 4);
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
  return true;
}

template <int kDepth>
__device__ __forceinline__ Quad merge_warps(const char* rings, int warps, int ring_bytes, int index,
                                            int column) {
  const char* row = rings + index * kPartPitch<kDepth> * sizeof(float);
  Quad merged;
#pragma unroll 1
  for (int first = 0; first < warps; first += kTogether) {
    Quad quads[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i, row += ring_bytes) {
      if (first + i < warps)
        quads[i] = Quad::load<kDepth>(reinterpret_cast<const float*>(row), column);
    }
    merged.add(quads);
  }
  return merged;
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
__device__ __forceinline__ void clear_unused_queries(char* queries, const RowTile& tile) {
  using Layout = Staged<T, kDepth>;
#pragma unroll 1
  for (int i = tile.rows * Layout::kPitch + threadIdx.x * sm80::kPackBytes; i < Layout::kQueryBytes;
       i += blockDim.x * sm80::kPackBytes) {
    *reinterpret_cast<uint4*>(queries + i) = {};
  }
}

template <class Open, class Reach, class Meet>
struct Pace {
  Open open;
  Reach reach;
  Meet meet;
};

template <class T, int kDepth>
__global__ void __maxnreg__(kRegisters<kDepth * sizeof(T)>)
    team_kernel(const __grid_constant__ Job job) {
  using Layout = Staged<T, kDepth>;
  extern __shared__ __align__(128) char shared[];
  const DecodeShape& shape = job.shape;
  const RowTile tile(job, 0);
  const int ring_bytes = shape.stages * Layout::kStageBytes;
  char* rings = shared + Layout::kQueryBytes;
  stamp(job, 0);
  const int index = blockIdx.x / job.by_team, rank = blockIdx.x - index * shape.team;
  const int batch = index / job.by_kv_heads;
  const Place place{batch, index - batch * job.call.size.kv_heads, 0};
  Length cached = Length::of(job.call, batch, true);
  clear_unused_queries<T, kDepth>(shared, tile);
  const Team<T, kDepth> team(job, tile, rings + shape.warps * ring_bytes);
  const Shares shares(job, tile);
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    const Request request = shares.request_for(cached.keys(job.call));
    const int length = (request.cost - 1) / job.by_team + 1;
    const Range rounds{rank * length, min((rank + 1) * length, request.cost)};
    if (is_guess) {
      ask_for_head<T>(tile, place, request, {rounds.begin, min(rounds.end, rounds.begin + shape.early)});
      team.open();
    }
    const auto open = [&] {
      stamp(job, 1);
      await_prior_kernels(length <= shape.closing);
      stamp(job, 2);
      cached = Length::of(job.call, batch);
    };
    const auto reach = [&](int round) {
      if (round + shape.closing >= rounds.end) admit_next_kernel();
    };
    const auto meet = [&] { return !__syncthreads_or((sm80::compute_now(cached.low), sm80::compute_now(cached.high), cached.keys(job.call) != request.cached)); };
    if (attend<T, kDepth>(job, tile, request, place, rounds, shared,
                          rings + threadIdx.x / kWarpSize * ring_bytes, Pace{open, reach, meet})) {
      break;
    }
    sm80::await_copy_groups<0>();
    __syncthreads();
  }
  stamp(job, 5);
  __syncthreads();
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < tile.rows * kDepth; i += 4 * blockDim.x) {
    team.send(merge_warps<kDepth>(rings, shape.warps, ring_bytes, i / kDepth, i % kDepth), i / 4);
  }
  stamp(job, 6);
  admit_next_kernel();
  team.merge(place);
  if (job.call.appended.count) store_appended<T>(job, blockIdx.x, gridDim.x);
  stamp(job, 7);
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
  clear_unused_queries<T, kDepth>(shared, tile);
  stamp(job, 0);
  Shares shares(job, tile);
  Scout<T> scout(tile, shares);
  Stretch own;
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    own = shares.cut(hand, is_guess);
    if (is_guess || shape.lead) scout.start(own);
    if (!is_guess) break;
    scout.ask_for({0, own.rounds.begin + shape.early}, INT_MAX);
    stamp(job, 1);
    await_prior_kernels(own.rounds.end - own.rounds.begin <= shape.closing);
    stamp(job, 2);
    if (shares.confirm_guess()) break;
  }
  stamp(job, 3);
  if (hand >= shape.hands) {
    const int hand_blocks = shape.hands * shape.row_tiles;
    store_appended<T>(job, blockIdx.x - hand_blocks, gridDim.x - hand_blocks);
#pragma unroll 1
    for (int served = hand - shape.hands; served < shape.hands; served += shape.mergers) {
      merge_slice(tile, shares, mail, served);
    }
    stamp(job, 7);
    return;
  }

  const Range share = own.rounds;
  const Place first = own.place;
  const bool closes_first =
      first.start < share.begin && first.start + own.request.cost <= share.end;
#pragma unroll 1
  while (own.place.start < share.end) {
    const Place done = own.place;
    const Range rounds{max(share.begin - done.start, 0),
                       min(share.end - done.start, own.request.cost)};
    const bool begins = rounds.begin == 0, ends = rounds.end == own.request.cost;
    const auto reach = [&](int round) {
      if (shape.lead) scout.ask_for({min(round, done.start + rounds.end - shape.start_cost), round + shape.lead}, shape.reach);
      if (round + shape.closing >= share.end) admit_next_kernel();
    };
    attend<T, kDepth>(job, tile, own.request, done, rounds, shared,
                      rings + threadIdx.x / kWarpSize * ring_bytes, Pace{[] {}, reach, [] { return __syncthreads(), true; }});
    stamp(job, 5);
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
    if (own.place.start < share.end) __syncthreads();
  }

  stamp(job, 6);
  if (shape.mergers) return;
  admit_next_kernel();
  store_appended<T>(job, blockIdx.x, gridDim.x);
  if (closes_first) {
    mail.merge(tile, first, {shares.hand_at(first.start), hand + 1}, {0, tile.rows * kDepth / 4});
  }
  stamp(job, 7);
}

template <class T>
void decode_as(const Context& context, const DecodeParams& params) {
  const DecodeShape& shape = params.shape;
  dispatch_value<64, 128, 256>(shape.depth, [&]<int kDepth>() {
    using Layout = Staged<T, kDepth>;
    const int bytes = Layout::kQueryBytes + shape.warps * shape.stages * Layout::kStageBytes + Team<T, kDepth>::inbox_bytes(shape.team, params.call.size.heads / params.call.size.kv_heads * params.call.size.queries);
    if (shape.team > 8) cudaFuncSetAttribute(team_kernel<T, kDepth>, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    require(shape.warps <= kMaxWarps && shape.stages >= 1 && shape.stages <= 4 &&
                shape.shared_bytes == bytes,
            "a block that the kernel can be");
    if (shape.team > 1) return launch<team_kernel<T, kDepth>>(context, {shape.hands, shape.warps * kWarpSize, bytes, shape.team}, Job(params));
    launch<decode_kernel<T, kDepth>>(
        context,
        {int64_t{shape.row_tiles} * (shape.hands + shape.mergers), shape.warps * kWarpSize, bytes, shape.team},
        Job(params));
  });
}

}  // namespace hpc::attention::decode
