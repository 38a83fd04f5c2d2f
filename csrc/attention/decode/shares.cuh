// Cuts the work into equal shares, from lengths that only the device knows. A round is one step of
// each warp of a block. The rounds of all key heads of all sequences lie along one line, and every
// warp works out for itself which stretch of it falls to its block.
#pragma once

#include "attention/decode/cache.cuh"
#include "attention/scores.cuh"

namespace hpc::attention::decode {

__device__ __forceinline__ bool holds(Range range, int index) {
  return index >= range.begin && index < range.end;
}

struct RowTile {
  const Job& job;
  int first, rows;

  __device__ __forceinline__ RowTile(const Job& job, int index)
      : job(job),
        first(index * kTileRows),
        rows(min(job.group * job.call.size.queries - first, kTileRows)) {}

  // Rows past the tile's last repeat it.
  __device__ __forceinline__ int query(int row) const {
    return (first + min(row, rows - 1)) / job.by_group;
  }

  __device__ __forceinline__ int head(int kv_head, int row) const {
    return (kv_head - query(row)) * job.group + first + min(row, rows - 1);
  }

  // By the two rows that a lane has scores of.
  __device__ __forceinline__ void find_keys_seen(Range (&seen)[2], const Sequence& sequence) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = query(lane_row() + 8 * half);
      seen[half] = sequence.keys_seen(job.call.scoring.band, own, own);
    }
  }
};

// What a tile of rows has to do for each key head of one sequence.
struct Request {
  int cached;
  Sequence sequence;
  Range seen;
  int cost;  // In rounds, and never zero.

  // Steps start on multiples of their length, and so stay inside pages.
  __device__ __forceinline__ int first_key() const { return seen.begin & -kStepKeys; }

  __device__ __forceinline__ Range keys(const Job& job, Range rounds) const {
    const int round_keys = job.shape.warps * kStepKeys;
    return {first_key() + rounds.begin * round_keys,
            min(first_key() + rounds.end * round_keys, seen.end)};
  }
};

struct Place {
  int batch, head;
  int start;  // Of this key head, on the line.
};

// A hand's share, and a key head in it.
struct Stretch {
  Range rounds;
  Place place;
  Request request;
};

// All of it is for a whole warp.
class Shares {
 public:
  // `noted` is a copy of the lengths to go by, if any.
  __device__ __forceinline__ Shares(const Job& job, const RowTile& tile, const int* noted = nullptr)
      : job_(job), noted_(noted), first_query_(tile.query(0)), last_query_(tile.query(kTileRows)) {}

  __device__ __forceinline__ int length_of(int batch) const {
    return noted_ ? noted_[batch] : cached_keys(job_.call, batch);
  }

  __device__ __forceinline__ Request request_for(int cached) const {
    const DecodeCall& call = job_.call;
    Request request{cached, {0, 0, call.size.queries, 0, cached + call.appended.count}};
    request.seen = request.sequence.keys_seen(call.scoring.band, first_query_, last_query_);
    const unsigned steps = max(request.seen.end - request.first_key() - 1, 0) / kStepKeys;
    request.cost = steps / job_.by_warps + 1 + job_.shape.start_cost;
    return request;
  }

  // Comes before all that follows.
  __device__ __forceinline__ void cut() {
    held_ = length_of(min(lane(), job_.call.size.batch - 1));
    const AttentionSize& size = job_.call.size;
    if (is_even()) {
      ends_ = request_for(held_).cost;
      total_ = ends_ * size.batch * size.kv_heads;
    } else {
      ends_ = run_ends({0, size.batch});
      total_ = __shfl_sync(kFullWarp, ends_, kWarpSize - 1) * size.kv_heads;
    }
    length_ = (total_ - 1) / job_.by_hands + 1;
  }

  __device__ __forceinline__ int length() const { return length_; }
  __device__ __forceinline__ int total() const { return total_; }
  __device__ __forceinline__ int hand_at(unsigned round) const { return round / length_; }

  __device__ __forceinline__ Request request(int batch) const {
    return request_for(holds_lengths() ? __shfl_sync(kFullWarp, held_, batch) : length_of(batch));
  }

  // At its first key head. That of an empty share starts past the end.
  __device__ __forceinline__ Stretch stretch_of(int hand) const {
    const Range rounds{hand * length_, min((hand + 1) * length_, total_)};
    const Place place = rounds.begin < rounds.end ? place_at(rounds.begin) : Place{0, 0, total_};
    return {rounds, place, request(place.batch)};
  }

  __device__ __forceinline__ void leave_head(Stretch& stretch) const {
    Place& place = stretch.place;
    place.start += stretch.request.cost;
    if (place.start < stretch.rounds.end && ++place.head == job_.call.size.kv_heads) {
      place.head = 0;
      stretch.request = request(++place.batch);
    }
  }

  // Narrows the sequences down to a 32nd at a time.
  __device__ __forceinline__ Place place_at(int round) const {
    const int kv_heads = job_.call.size.kv_heads;
    if (is_even()) {
      const int index = static_cast<unsigned>(round) / ends_, batch = index / job_.by_kv_heads;
      return {batch, index - batch * kv_heads, index * ends_};
    }
    Range batches{0, job_.call.size.batch};
    int start = 0;
    for (int ends = ends_;; ends = run_ends(batches)) {
      const int lane = __popc(__ballot_sync(kFullWarp, start + ends * kv_heads <= round));
      const int end = __shfl_sync(kFullWarp, ends, lane);
      const int before = __shfl_sync(kFullWarp, ends, max(lane - 1, 0)) * (lane > 0);
      start += before * kv_heads;
      batches = run(batches, lane);
      if (batches.end - batches.begin <= 1) {
        const int head = static_cast<unsigned>(round - start) / (end - before);
        return {batches.begin, head, start + head * (end - before)};
      }
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  // Whether `held_` has all lengths, one to a lane.
  __device__ __forceinline__ bool holds_lengths() const {
    return job_.call.size.batch <= kWarpSize || !job_.call.cache.lengths.data;
  }

  // Whether all sequences are known to have one length. `ends_` is then the cost of a key head.
  __device__ __forceinline__ bool is_even() const {
    return job_.call.size.batch == 1 || !job_.call.cache.lengths.data;
  }

  static __device__ __forceinline__ Range run(Range batches, int lane) {
    const int length = (batches.end - batches.begin + kWarpSize - 1) / kWarpSize;
    return {batches.begin + lane * length, min(batches.begin + (lane + 1) * length, batches.end)};
  }

  // The cost of one key head of the sequences up to the end of this lane's run.
  __device__ __forceinline__ int run_ends(Range batches) const {
    const Range own = run(batches, lane());
    int sum = 0;
#pragma unroll 1
    for (int batch = own.begin; batch < own.end; ++batch) {
      sum += request_for(holds_lengths() ? held_ : length_of(batch)).cost;
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kFullWarp, sum, distance);
      if (lane() >= distance) sum += earlier;
    }
    return sum;
  }

  const Job& job_;
  const int* noted_;
  int first_query_, last_query_, held_, ends_, total_, length_;
};

}  // namespace hpc::attention::decode
