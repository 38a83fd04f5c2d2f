// The warp that finds the hand's share and has it copied into the ring, without a pause between key
// heads. Its first lanes take the chunks of keys, the next those of values, and the rest the queries.
//
// The kernel before this one seldom changes the lengths. So the share is found while that one still
// runs, from a guess at them, and the first round is withdrawn if they then turn out to be others.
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
        ring_(job, shared),
        lengths_(reinterpret_cast<int*>(shared + job.ring.lengths)) {}

  __device__ __forceinline__ void run() {
    note_lengths(read_length(lane()));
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
  __device__ __forceinline__ bool is_in_team() const { return job_.shape.team > 1; }
  __device__ __forceinline__ int team_batch() const {
    return hand_ / job_.by_team / job_.by_kv_heads;
  }

  // Those that the hand's share depends on.
  __device__ __forceinline__ int length_count() const {
    return !job_.call.cache.lengths.data ? 0 : is_in_team() ? 1 : job_.call.size.batch;
  }

  __device__ __forceinline__ Length read_length(int index) const {
    if (index >= length_count()) return {};
    return Length::of<true>(job_.call, is_in_team() ? team_batch() : index);
  }

  __device__ __forceinline__ bool note(int index, Length length) const {
    if (index >= length_count()) return false;
    const int keys = length.keys(job_.call), before = lengths_[index];
    lengths_[index] = keys;
    return keys != before;
  }

  // `first` is the length at the lane's own index. Returns whether any differs from its last note.
  __device__ __forceinline__ bool note_lengths(Length first) const {
    constexpr int kAtOnce = 4;
    bool differs = note(lane(), first);
#pragma unroll 1
    for (int start = kWarpSize + lane(); start < length_count(); start += kAtOnce * kWarpSize) {
      Length lengths[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) lengths[i] = read_length(start + i * kWarpSize);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) differs |= note(start + i * kWarpSize, lengths[i]);
    }
    __syncwarp();
    return __any_sync(kFullWarp, differs);
  }

  __device__ __forceinline__ bool feed_share(bool is_guess) {
    Shares shares(job_, tile_, job_.call.cache.lengths.data ? lengths_ : nullptr);
    Stretch own;
    int opener = 0;
    if (is_in_team()) {
      const int index = hand_ / job_.by_team, rank = hand_ - index * job_.shape.team;
      own.place = {team_batch(), index - team_batch() * job_.call.size.kv_heads, 0};
      own.request = shares.request_for(shares.length_of(0));
      const int length = (own.request.cost - 1) / job_.by_team + 1;
      own.rounds = {rank * length, min((rank + 1) * length, own.request.cost)};
    } else {
      shares.cut();
      own = shares.stretch_of(hand_);
      if (own.rounds.begin < own.rounds.end) opener = shares.hand_at(own.place.start);
    }
    const bool has_rounds = is_in_team() || own.rounds.begin < own.rounds.end;
    if (is_guess && has_rounds) prefetch(own);
    if (is_guess) stamp(job_, 1);

#pragma unroll 1
    for (int round = own.rounds.begin;; ++round, is_guess = false) {
      const Request& request = own.request;
      const int start = own.place.start, end = start + request.cost;
      const bool is_last = round + 1 >= own.rounds.end;
      const bool opens = round == own.rounds.begin || round == start;
      Notice notice{Notice::kIsLast, 0, request.seen, own.place.batch, own.place.head,
                    request.sequence.keys, opener};
      Piece piece{};
      if (job_.call.cache.paging.table) await_prior_kernels();
      if (has_rounds) {
        notice.key = request.keys(job_, {round - start, 0}).begin;
        notice.flags = Notice::kHasRound | opens * Notice::kOpens |
                       (is_last || round + 1 == end) * Notice::kCloses |
                       (start < own.rounds.begin) * Notice::kBegunBefore |
                       (end > own.rounds.end) * Notice::kGoesOn | is_last * Notice::kIsLast;
        piece = piece_of(own, notice.key, opens);
      }
      ring_.await_room();
      await_prior_kernels();
      if (is_guess) stamp(job_, 2);
      const Length length = is_guess ? read_length(lane()) : Length{};
      int bytes = copy(piece);
      if (has_rounds && job_.call.appended.count) bytes += copy_appended(own, notice.key);
      if (is_guess) stamp(job_, 3);
      const bool is_withdrawn = is_guess && note_lengths(length);
      if (is_withdrawn) notice.flags = 0;
      ring_.publish(notice, bytes);
      if (is_guess) stamp(job_, 8);
      if (is_withdrawn || is_last) return !is_withdrawn;
      if (round + 1 == end) shares.leave_head(own);
    }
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

  __device__ __forceinline__ void prefetch(const Stretch& own) const {
    const int first = own.rounds.begin - own.place.start;
    const int count = min(job_.shape.prefetched, own.rounds.end - own.rounds.begin);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Piece piece = piece_of(own, own.request.keys(job_, {first + i, 0}).begin, i == 0);
      if (piece.source) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece.source),
                     "r"(piece.bytes));
      }
      __syncwarp();
    }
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
  int hand_;
  Ring ring_;
  int* lengths_;
};

}  // namespace hpc::attention::decode
