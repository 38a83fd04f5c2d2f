// Brings a thread's packs through shared memory, several steps ahead of their use. Each thread has
// slots of its own, so no barrier is needed. The way back starts with the packs that the way out
// left in the slots: a tile that fits is read from device memory once.
#pragma once

#include "channel_norm/walk.cuh"

namespace hpc::channel_norm {

// Operand 0 is x, and the last is the residual, which may be absent. `slots` is kAhead, or the
// number of steps if that is less. A thread that goes both ways may have more.
template <class T, class Walk, int kOperands, int kAhead>
class Ring {
 public:
  using Packs = Pack<T>[kOperands];

  __device__ __forceinline__ Ring(const Walk& walk, void* shared, int slots,
                                  const void* const (&sources)[kOperands])
      : walk_(walk), slots_(slots) {
#pragma unroll
    for (int i = 0; i < kOperands; ++i) sources_[i] = static_cast<const char*>(sources[i]);
    slot_bytes_ = (kOperands - 1 + has_residual()) * blockDim.x * sizeof(Pack<T>);
    first_slot_ = __cvta_generic_to_shared(static_cast<Pack<T>*>(shared) + threadIdx.x);
    last_slot_ = first_slot_ + (slots - 1) * slot_bytes_;
  }

  __device__ __forceinline__ bool has_residual() const { return sources_[kOperands - 1]; }

  // Starts the first copies of the way out, which has the residual for its last steps only.
  __device__ __forceinline__ void start_out(int residual_steps) {
    residual_steps_ = has_residual() ? residual_steps : 0;
    start<kOut>(0);
  }

  // Starts the first copies of the way back, for a thread that has not been out.
  __device__ __forceinline__ void start_back() { start<kBack>(max(walk_.steps - 1, 0)); }

  // Follows the way out with the way back.
  __device__ __forceinline__ void turn() {
    advance<kBack>(next_slot_);
    if (walk_.steps > slots_) fetch_cursor_ = walk_.seek(walk_.steps - slots_ - 1);
  }

  // Calls `body(spot, packs)` for each step.
  template <Direction kDirection, class Body>
  __device__ __forceinline__ void run(bool with_residual, Body body) {
    auto cursor = walk_.seek(kDirection == kOut ? 0 : max(walk_.steps - 1, 0));
#pragma unroll 1
    for (int left = walk_.steps; left > 0; --left) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
      Packs packs;
#pragma unroll
      for (int i = 0; i < kOperands; ++i) {
        if (i < kOperands - 1 || with_residual) packs[i] = load(operand(i, next_slot_));
      }
      if (kDirection == kOut && left > kAhead) {
        fetch<kOut>(fetch_slot_, left - kAhead <= residual_steps_);
        advance<kOut>(fetch_slot_);
      }
      if (kDirection == kBack && left > slots_) fetch<kBack>(next_slot_, with_residual);
      commit();
      advance<kDirection>(next_slot_);
      body(walk_.spot(cursor), packs);
      walk_.template move<kDirection>(cursor);
    }
  }

 private:
  static __device__ __forceinline__ unsigned operand(int index, unsigned slot) {
    return slot + index * blockDim.x * unsigned{sizeof(Pack<T>)};
  }

  // Through a generic pointer, nvcc 13.0 never finishes compiling this.
  static __device__ __forceinline__ Pack<T> load(unsigned address) {
    uint4 words;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return bits_as<Pack<T>>(words);
  }

  template <Direction kDirection>
  __device__ __forceinline__ void advance(unsigned& slot) const {
    if constexpr (kDirection == kOut) slot = slot == last_slot_ ? first_slot_ : slot + slot_bytes_;
    if constexpr (kDirection == kBack) slot = slot == first_slot_ ? last_slot_ : slot - slot_bytes_;
  }

  // Even an empty group is committed, so that a wait always counts kAhead steps back.
  static __device__ __forceinline__ void commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  template <Direction kDirection>
  __device__ __forceinline__ void start(int step) {
    next_slot_ = fetch_slot_ = first_slot_;
    fetch_cursor_ = walk_.seek(step);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int left = walk_.steps - i;
      if (left > 0) {
        fetch<kDirection>(fetch_slot_,
                          kDirection == kOut ? left <= residual_steps_ : has_residual());
        advance<kDirection>(fetch_slot_);
      }
      commit();
    }
  }

  // A pack at the tensor's end may reach past it, but being aligned it stays within the page.
  template <Direction kDirection>
  __device__ __forceinline__ void fetch(unsigned slot, bool with_residual) {
    const bool exists = walk_.exists(fetch_cursor_);
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
      if (!exists || (i == kOperands - 1 && !with_residual)) continue;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(operand(i, slot)),
                   "l"(sources_[i] + walk_.spot(fetch_cursor_).offset)
                   : "memory");
    }
    walk_.template move<kDirection>(fetch_cursor_);
  }

  const Walk& walk_;
  const char* sources_[kOperands];
  int slots_, residual_steps_;
  unsigned slot_bytes_, first_slot_, last_slot_, next_slot_, fetch_slot_;
  typename Walk::Cursor fetch_cursor_;
};

}  // namespace hpc::channel_norm
