// The warps that find the hand's share and have it copied into the ring, without a pause between
// key heads. One warp would be too slow, so each stage has its own. Its first lanes take the chunks
// of keys, the next those of values, and the rest the queries.
//
// The kernel before this one seldom changes the lengths. So the share is found while that one still
// runs, from a guess at them, and found again if they then turn out to be others.
#pragma once

#include "attention/decode/sm90/ring.cuh"
#include "core/launch.cuh"

namespace hpc::attention::decode {

template <class T, int kDepth>
class Feeder {
 public:
  __device__ __forceinline__ Feeder(const StreamJob& job, const RowTile& tile, int hand,
                                    char* shared)
      : job_(job),
        tile_(tile),
        hand_(hand),
        stage_(threadIdx.x / kWarpSize - job.shape.warps),
        ring_(job, shared, stage_),
        lengths_(reinterpret_cast<int*>(shared + job.ring.lengths)) {}

  __device__ __forceinline__ void run() {
    note_lengths();
#pragma unroll 1
    for (bool is_guess = true; !feed_share(is_guess); is_guess = false) continue;
  }

 private:
  // What one lane copies of a round.
  struct Piece {
    const void* source;  // Null for a page that does not exist.
    int offset, bytes;
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ bool takes_values() { return lane() & kChunks; }
  static __device__ __forceinline__ bool takes_queries() { return lane() >= 2 * kChunks; }
  __device__ __forceinline__ int threads() const { return job_.shape.stages * kWarpSize; }

  // A barrier of all feeders.
  __device__ __forceinline__ bool any_feeder(bool holds) const {
    int any;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, 2, %2, p; selp.b32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"(int{holds}), "r"(threads())
        : "memory");
    return any;
  }

  // For all feeders. Returns whether any length differs from what was noted before.
  __device__ __forceinline__ bool note_lengths() const {
    const DecodeCall& call = job_.call;
    if (!call.cache.lengths.data) return false;
    bool differs = false;
#pragma unroll 1
    for (int batch = stage_ * kWarpSize + lane(); batch < call.size.batch; batch += threads()) {
      const int keys = Length::of<true>(call, batch).keys(call);
      differs |= lengths_[batch] != keys;
      lengths_[batch] = keys;
    }
    __syncwarp();
    return any_feeder(differs);
  }

  // Returns false, having fed nothing, if the guess was wrong.
  __device__ __forceinline__ bool feed_share(bool is_guess) {
    Shares shares(job_, tile_, job_.call.cache.lengths.data ? lengths_ : nullptr);
    shares.cut();
    Stretch own = shares.stretch_of(hand_);
    const auto& [rounds, place, request] = own;
    const int opener = shares.hand_at(place.start);
#pragma unroll 1
    for (int round = rounds.begin + stage_;;) {
      const bool has_round = round < rounds.end;
      while (has_round && round >= place.start + request.cost) shares.leave_head(own);
      const bool opens = round == rounds.begin || round == place.start;
      const int key = request.keys(job_, {round - place.start, 0}).begin;
      const Piece piece = has_round ? piece_of(own, key, opens) : Piece{};
      if (is_guess) {
        is_guess = false;
        if (stage_ < job_.shape.prefetched) prefetch(piece);
        any_feeder(false);  // All have done with the notes.
        await_prior_kernels();
        if (note_lengths()) return false;
        if (job_.call.cache.paging.table) continue;
      }
      if (!has_round) break;

      const int end = place.start + request.cost;
      const bool is_last = round + 1 == rounds.end;
      const int flags = Notice::kHasRound | (is_last || round + 1 == end) * Notice::kCloses |
                        (place.start < rounds.begin) * Notice::kBegunBefore |
                        (end > rounds.end) * Notice::kGoesOn | is_last * Notice::kIsLast;
      ring_.await_room();
      int bytes = copy(piece);
      if (job_.call.appended.count) bytes += copy_appended(own, key);
      ring_.publish(
          {flags, key, request.seen, place.batch, place.head, request.sequence.keys, opener},
          bytes);
      round += job_.shape.stages;
    }
    if (rounds.begin >= rounds.end && stage_ == 0) ring_.publish({Notice::kIsLast}, 0);
    return true;
  }

  __device__ __forceinline__ int row_bytes() const { return job_.ring.row_bytes[takes_values()]; }

  __device__ __forceinline__ int chunk_offset() const {
    return takes_values() * job_.ring.values +
           lane() % kChunks * job_.ring.chunk_pitch[takes_values()];
  }

  // Those of the lane's chunk, up to the last that is seen.
  __device__ __forceinline__ Range chunk_keys(const Request& request, int round_key) const {
    const int key = round_key + lane() % kChunks * job_.ring.chunk_keys;
    return {key, min(key + job_.ring.chunk_keys, request.seen.end)};
  }

  __device__ __forceinline__ Piece piece_of(const Stretch& own, int round_key, bool opens) const {
    const DecodeCall& call = job_.call;
    const auto [batch, head, _] = own.place;
    if (takes_queries()) {
      const int row = lane() - 2 * kChunks;
      if (!opens || row >= tile_.rows) return {};
      return {call.q.row<T>(batch, tile_.head(head, row), tile_.query(row)),
              job_.ring.queries + row * Staged<T, kDepth>::kPitch, job_.ring.row_bytes[0]};
    }
    const Range keys = chunk_keys(own.request, round_key);
    const int rows = min(keys.end, own.request.cached) - keys.begin;
    if (rows <= 0) return {};
    const Slot slot = Slot::of<true>(job_, batch, keys.begin);
    const Planes& planes = (takes_values() ? call.cache.v : call.cache.k).planes;
    return {slot.exists(call.cache.paging) ? planes.row<T>(slot.page, head, slot.row) : nullptr,
            chunk_offset(), rows * row_bytes()};
  }

  static __device__ __forceinline__ void prefetch(const Piece& piece) {
    if (piece.source) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece.source),
                   "r"(piece.bytes));
    }
    __syncwarp();
  }

  // Returns the bytes that are on their way.
  __device__ __forceinline__ int copy(const Piece& piece) const {
    if (piece.source) {
      ring_.copy(piece.offset, piece.source, piece.bytes);
    } else if (piece.bytes) {
      // A key on a page that does not exist is NaN, which shows in each query that sees it.
      auto* words = reinterpret_cast<uint32_t*>(ring_.stage() + piece.offset);
#pragma unroll 1
      for (int i = 0; i < piece.bytes / 4; ++i) words[i] = takes_values() ? 0u : ~0u;
      ptx::fence_proxy_async(ptx::space_shared);
    }
    __syncwarp();
    return piece.source ? piece.bytes : 0;
  }

  // They are read from where they came, so that nobody waits for their way into the cache.
  __device__ __forceinline__ int copy_appended(const Stretch& own, int round_key) const {
    const Heads& heads = takes_values() ? job_.call.appended.v : job_.call.appended.k;
    const Range keys = chunk_keys(own.request, round_key);
    int bytes = 0;
#pragma unroll 1
    for (int key = max(keys.begin, own.request.cached); key < keys.end && !takes_queries(); ++key) {
      ring_.copy(chunk_offset() + (key - keys.begin) * row_bytes(),
                 heads.row<T>(own.place.batch, own.place.head, key - own.request.cached),
                 row_bytes());
      bytes += row_bytes();
    }
    __syncwarp();
    return bytes;
  }

  const StreamJob& job_;
  const RowTile& tile_;
  int hand_, stage_;
  Ring ring_;
  int* lengths_;
};

}  // namespace hpc::attention::decode
