// Sums a tile over its range of K, through a ring of stages in shared memory.
#pragma once

#include "core/launch.cuh"
#include "tile/sm80/mma.cuh"

namespace hpc::sm80 {

// A and B bring the factors' tiles in, as a Loader does; they need shift only if the cut takes any
// alignment. Making a ring touches no memory, so it can overlap the kernel before.
template <class S, class A, class B>
class Ring {
  using Product = WarpProduct<S>;
  static constexpr int kAhead = S::kCut.stages - 1, kRounds = Product::kRounds;

 public:
  __device__ __forceinline__ Ring(int steps, const A& a, const B& b, char* ring)
      : steps_(steps), a_(a), b_(b), ring_(ring) {}

  // Waits for the kernels before this one, and starts the first steps' copies.
  __device__ __forceinline__ void start() {
    await_prior_kernels();
    a_.load_first(shared_address(ring_), steps_ > 0);
    b_.load_first(shared_address(ring_) + S::kABytes, steps_ > 0);
    close_copy_group();
#pragma unroll 1
    for (int step = 1; step < kAhead; ++step) {
      if (step < steps_) load(step * S::kStageBytes);
      close_copy_group();
    }
  }

  // Ends on a barrier, after which the ring is free.
  __device__ __forceinline__ void finish(Product& product) {
    if constexpr (S::kCut.any_alignment || Product::kIsSplit) {
      run_plain(product);
    } else {
      run_overlapped(product);
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ void run_plain(Product& product) {
    // Where registers are short, the compiler must not read many rounds ahead.
    constexpr int kRoundsAtOnce = Product::kIsSplit ? 1 : S::kIsLarge ? 2 : kRounds;
    constexpr bool kReadsEarly = !S::kIsLarge && kRoundsAtOnce == kRounds;
    int free = kAhead * S::kStageBytes;
#pragma unroll 1
    for (int steps_left = steps_; steps_left > 0; --steps_left) {
      const int full = after(free);
      await_stage(full);
      typename Product::Operands first;
      if constexpr (kReadsEarly) first = reader_.read(ring_ + full, 0);
      if (steps_left > kAhead) load(free);
      close_copy_group();
#pragma unroll kRoundsAtOnce
      for (int round = 0; round < kRounds; ++round) {
        product.add(round || !kReadsEarly ? reader_.read(ring_ + full, round) : first);
      }
      free = full;
    }
  }

  // Reads each round's fragments during the products of the round before, across the barrier too,
  // and spreads the copies among the rounds.
  __device__ __forceinline__ void run_overlapped(Product& product) {
    int free = kAhead * S::kStageBytes;
    typename Product::Operands held = {};
#pragma unroll 1
    for (int steps_left = steps_; steps_left > 0; --steps_left) {
      const int full = after(free);
      await_stage(full);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const auto next = reader_.read(ring_ + full, round);
        load(free, steps_left > kAhead, round, kRounds);
        product.add(held);
        held = next;
      }
      close_copy_group();
      free = full;
    }
    product.add(held);
  }

  static __device__ __forceinline__ int after(int stage) {
    return stage == kAhead * S::kStageBytes ? 0 : stage + S::kStageBytes;
  }

  __device__ __forceinline__ void load(int stage, bool wanted = true, int share = 0,
                                       int shares = 1) {
    a_.load_next(shared_address(ring_) + stage, wanted, share, shares);
    b_.load_next(shared_address(ring_) + stage + S::kABytes, wanted, share, shares);
  }

  // The barrier also says that all warps have read the stage before.
  __device__ __forceinline__ void await_stage(int stage) {
    await_copy_groups<kAhead - 1>();
    if constexpr (S::kCut.any_alignment) shift(ring_ + stage, ring_ + stage + S::kABytes);
    __syncthreads();
  }

  __device__ __forceinline__ void shift(char* a, char* b) {
    if (!S::kIsLarge && a_.is_shifted() && b_.is_shifted()) {
      __syncwarp();
      const auto a_packs = a_.read_shifted(a);
      const auto b_packs = b_.read_shifted(b);
      __syncwarp();
      a_.write_shifted(a, a_packs);
      b_.write_shifted(b, b_packs);
    } else {
      if (a_.is_shifted()) a_.shift(a);
      if (b_.is_shifted()) b_.shift(b);
    }
  }

  int steps_;
  A a_;
  B b_;
  typename Product::template Reader<typename A::Layout, typename B::Layout> reader_;
  char* ring_;
};

}  // namespace hpc::sm80
