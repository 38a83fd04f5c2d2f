// The rows that a persistent block has on their way in.
#pragma once

#include "device/row_share.cuh"
#include "reduction/norm.h"

namespace hpc {

// Shared memory as [stage][operand][slot][thread]. A thread reads only what it copied itself, so
// the ring needs no barrier.
template <class T, int kPacks>
class RowRing {
 public:
  __device__ __forceinline__ RowRing(void* memory, const RowSweep& sweep, int operands)
      : own_(static_cast<Pack<T>*>(memory) + threadIdx.x),
        sweep_(sweep),
        stage_packs_(operands * kPacks * blockDim.x) {}

  // Starts to copy the share's columns of a row into the current stage.
  template <class Share>
  __device__ __forceinline__ void copy(int operand, const Share& share, const Rows& tensor,
                                       int64_t row) {
    const T* source = share.part_of(tensor, row);
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) {
      if (share.covers(slot)) copy_async<true>(&at(operand, slot), source + share.offset(slot));
    }
  }

  // Ends the copies into the current stage, even if there were none.
  __device__ __forceinline__ void advance() {
    asm volatile("cp.async.commit_group;" ::: "memory");
    stage_ += stage_packs_;
    if (stage_ == sweep_.stages * stage_packs_) stage_ = 0;
  }

  // Once every stage has been filled, waits for the current one.
  __device__ __forceinline__ void await() const {
    if (sweep_.stages == 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
    if (sweep_.stages == 2) asm volatile("cp.async.wait_group 1;" ::: "memory");
    asm volatile("cp.async.wait_group %0;" ::"n"(kMaxStages - 1) : "memory");
  }

  __device__ __forceinline__ Pack<T>& at(int operand, int slot) const {
    return own_[stage_ + (operand * kPacks + slot) * blockDim.x];
  }

  // The shared memory after the ring.
  __device__ __forceinline__ void* end() const {
    return own_ - threadIdx.x + sweep_.stages * stage_packs_;
  }

 private:
  Pack<T>* own_;
  const RowSweep& sweep_;
  int stage_packs_;
  int stage_ = 0;
};

}  // namespace hpc
