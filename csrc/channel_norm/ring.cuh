// Brings a thread's packs through shared memory, several steps ahead of their use. Each thread has
// slots of its own, so no barrier is needed. The way back starts with the packs that the way out
// left in the slots: a tile that fits is read from device memory once.
#pragma once

#include "channel_norm/walk.cuh"

namespace hpc::channel_norm {

enum Direction { kOut = 1, kBack = -1 };

// Operand 0 is x, and the last is the residual, which may be absent. `slots` must be at least
// kAhead, or else the number of steps.
template <class T, class Walk, int kOperands, int kAhead>
class Ring {
 public:
  using Packs = Pack<T>[kOperands];

  __device__ __forceinline__ Ring(const Walk& walk, void* shared, int slots,
                                  const void* const (&sources)[kOperands])
      : walk_(walk), own_(static_cast<Pack<T>*>(shared) + threadIdx.x), slots_(slots) {
#pragma unroll
    for (int i = 0; i < kOperands; ++i) sources_[i] = static_cast<const T*>(sources[i]);
  }

  __device__ __forceinline__ bool has_residual() const { return sources_[kOperands - 1]; }

  // On the way out, fetches the residual for the last `steps` steps only.
  __device__ __forceinline__ void limit_residual(int steps) { residual_from_ = walk_.steps - steps; }

  // Starts the first copies of the way out.
  __device__ __forceinline__ void start_out() {
    missing_ = walk_.steps;
    start<kOut>(0, 0);
  }

  // Starts the first copies of the way back, for a thread that has not been out.
  __device__ __forceinline__ void start_back() {
    missing_ = walk_.steps;
    start<kBack>(walk_.steps - 1, 0);
  }

  // Follows the way out with the way back.
  __device__ __forceinline__ void turn() {
    missing_ = walk_.steps - slots_;
    residual_from_ = 0;
    next_slot_ = advanced<kBack>(next_slot_);
    fetch_slot_ = (next_slot_ + kAhead * (slots_ - 1)) % slots_;
  }

  // Calls `body(spot, packs)` for each step.
  template <Direction kDirection, class Body>
  __device__ __forceinline__ void run(Body body) {
    int step = kDirection == kOut ? 0 : walk_.steps - 1;
#pragma unroll 1
    for (; unsigned(step) < walk_.steps; step += kDirection) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
      Packs packs;
#pragma unroll
      for (int i = 0; i < kOperands; ++i) {
        packs[i] = i < kOperands - 1 || has_residual() ? *slot(i, next_slot_) : Pack<T>{};
      }
      next_slot_ = advanced<kDirection>(next_slot_);
      fetch<kDirection>(step + kAhead * kDirection);
      body(walk_.at(step), packs);
    }
  }

 private:
  __device__ __forceinline__ Pack<T>* slot(int operand, int index) const {
    return own_ + (operand * slots_ + index) * blockDim.x;
  }

  template <Direction kDirection>
  __device__ __forceinline__ int advanced(int index) const {
    if constexpr (kDirection == kOut) return index + 1 == slots_ ? 0 : index + 1;
    return (index == 0 ? slots_ : index) - 1;
  }

  template <Direction kDirection>
  __device__ __forceinline__ void start(int step, int index) {
    next_slot_ = fetch_slot_ = index;
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) fetch<kDirection>(step + i * kDirection);
  }

  // Commits a group even if it is empty, so that a wait always counts kAhead steps back.
  template <Direction kDirection>
  __device__ __forceinline__ void fetch(int step) {
    if (step >= 0 && step < missing_) {
      const Spot spot = walk_.at(step);
      // The last pack of a tensor may reach past its end.
      const int bytes = (32 - __clz(spot.mask)) * sizeof(T);
#pragma unroll
      for (int i = 0; i < kOperands; ++i) {
        if (i == kOperands - 1 && !(has_residual() && step >= residual_from_)) break;
        const unsigned target = __cvta_generic_to_shared(slot(i, fetch_slot_));
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target),
                     "l"(sources_[i] + spot.offset), "r"(bytes)
                     : "memory");
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    fetch_slot_ = advanced<kDirection>(fetch_slot_);
  }

  const Walk& walk_;
  const T* sources_[kOperands];
  Pack<T>* own_;
  int slots_;
  int next_slot_, fetch_slot_;
  int missing_;  // Steps from this one on are in the slots already, or do not exist.
  int residual_from_ = 0;
};

}  // namespace hpc::channel_norm
