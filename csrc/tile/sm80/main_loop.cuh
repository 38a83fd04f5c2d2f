// Sums a tile over its range of K, through a ring of stages in shared memory.
#pragma once

#include "core/launch.cuh"
#include "tile/sm80/loader.cuh"
#include "tile/sm80/mma.cuh"

namespace hpc::sm80 {

// Making one touches no memory, so it can overlap the kernel before.
template <class S>
class MainLoop {
  using LoaderA = Loader<S, S::kRows>;
  using LoaderB = Loader<S, S::kColumns>;
  using Product = WarpProduct<S>;
  static constexpr int kAhead = S::kCut.stages - 1, kRounds = Product::kRounds;
  static constexpr bool kAnyAlignment = S::kCut.any_alignment;

 public:
  __device__ __forceinline__ MainLoop(const TileTask& task, char* ring)
      : a_(task.a, task.row, task.first_k, task.depth),
        b_(task.b, task.column, task.first_k, task.depth),
        product_(task.a.k_major, task.b.k_major),
        ring_(ring),
        steps_(ceil_div<unsigned>(task.depth, S::kDepth)) {}

  // Waits for the kernels before this one, and starts the first steps' copies.
  template <class BeforeWait>
  __device__ __forceinline__ void start(BeforeWait before_wait) {
    if constexpr (S::kIsLarge) {
      await_prior_kernels();
    } else {
      auto a = a_.copies();
      auto b = b_.copies();
      a.compute_now();
      b.compute_now();
      before_wait();
      await_prior_kernels();
      load<kAnyAlignment>(a, b, 0, steps_ > 0);
      close_copy_group();
      advance();
    }
#pragma unroll 1
    for (int step = S::kIsLarge ? 0 : 1; step < kAhead; ++step) {
      if (step < steps_) load_step<kAnyAlignment>(step * S::kStageBytes);
      close_copy_group();
    }
  }

  // Ends on a barrier, after which the ring is free.
  __device__ __forceinline__ const Product& finish() {
    if constexpr (kAnyAlignment || std::is_same_v<typename S::Type, float>) {
      run_plain();
    } else {
      run_overlapped();
    }
    __syncthreads();
    return product_;
  }

 private:
  __device__ __forceinline__ void run_plain() {
    int free = kAhead * S::kStageBytes;
#pragma unroll 1
    for (int steps_left = steps_; steps_left > 0; --steps_left) {
      const int full = after(free);
      await_stage(full);
      const auto first = product_.read(ring_ + full, 0);
      if (steps_left > kAhead + kAnyAlignment) {
        load_step<false>(free);
      } else if (__builtin_expect(steps_left > kAhead, false)) {
        load_step<true>(free);
      }
      close_copy_group();
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        product_.add(round ? product_.read(ring_ + full, round) : first);
      }
      free = full;
    }
  }

  // Reads each round's fragments during the products of the round before, across the barrier too,
  // and spreads the copies among the rounds.
  __device__ __forceinline__ void run_overlapped() {
    int free = kAhead * S::kStageBytes;
    typename Product::Operands held = {};
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const int full = after(free);
      await_stage(full);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const auto next = product_.read(ring_ + full, round);
        load<false>(a_.copies(), b_.copies(), free, step + kAhead < steps_, round, kRounds);
        product_.add(held);
        held = next;
      }
      advance();
      close_copy_group();
      free = full;
    }
    product_.add(held);
  }

  static __device__ __forceinline__ int after(int stage) {
    return stage == kAhead * S::kStageBytes ? 0 : stage + S::kStageBytes;
  }

  template <bool kExact>
  __device__ __forceinline__ void load(const LoaderA::Copies& a, const LoaderB::Copies& b,
                                       int stage, bool wanted = true, int share = 0,
                                       int shares = 1) const {
    const uint32_t tiles = shared_address(ring_) + stage;
    a_.template start<kExact>(a, tiles, wanted, share, shares);
    b_.template start<kExact>(b, tiles + S::kABytes, wanted, share, shares);
  }

  __device__ __forceinline__ void advance() {
    a_.advance();
    b_.advance();
  }

  template <bool kExact>
  __device__ __forceinline__ void load_step(int stage) {
    load<kExact>(a_.copies(), b_.copies(), stage);
    advance();
  }

  // The barrier also says that all warps have read the stage before.
  __device__ __forceinline__ void await_stage(int stage) {
    await_copy_groups<kAhead - 1>();
    char *a = ring_ + stage, *b = a + S::kABytes;
    if (!S::kIsLarge && a_.is_shifted() && b_.is_shifted()) {
      __syncwarp();
      const auto a_packs = a_.read_shifted(a);
      const auto b_packs = b_.read_shifted(b);
      __syncwarp();
      a_.write_shifted(a, a_packs);
      b_.write_shifted(b, b_packs);
    } else {
      if (a_.is_shifted()) shift(a_, a);
      if (b_.is_shifted()) shift(b_, b);
    }
    __syncthreads();
  }

  template <class Side>
  static __device__ __forceinline__ void shift(const Side& side, char* tile) {
    __syncwarp();
    const auto packs = side.read_shifted(tile);
    __syncwarp();
    side.write_shifted(tile, packs);
  }

  LoaderA a_;
  LoaderB b_;
  Product product_;
  char* ring_;
  int steps_;
};

}  // namespace hpc::sm80
