// One thread's share of a row: up to kPacks aligned 16-byte packs, each in a numbered slot.
//
// Every operand's row must start as far from a 16-byte boundary as it would in a dense, aligned
// tensor (`rows_in_phase` in Python). A pack at an end of a ragged row is loaded whole, with its
// neighbours' elements, which `holds` and `for_each` leave out and `store` does not write.
#pragma once

#include "device/math.cuh"
#include "device/pack.cuh"
#include "device/row_tiling.h"

namespace hpc {

// One 16-byte load that stays where it is written. Cache hints measure slower than none.
template <class T>
__device__ __forceinline__ Pack<T> load_streaming(const T* address) {
  uint4 bits;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits_as<Pack<T>>(bits);
}

// Starts to copy a pack from global to shared memory. The way through L1 gets more bandwidth from
// device memory, as long as shared memory leaves L1 the room for all that is on its way.
template <bool kThroughL1 = false>
__device__ __forceinline__ void copy_async(void* destination, const void* source) {
  const unsigned address = __cvta_generic_to_shared(destination);
  if constexpr (kThroughL1) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(source)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(source)
                 : "memory");
  }
}

// The compiler would otherwise fold a row's address into each slot's, in 64-bit arithmetic.
template <class T>
__device__ __forceinline__ T* computed_once(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Slots and indices within a pack must be known at compile time, as in an unrolled loop.
template <class T, int kPacks, bool kRagged>
class RowShare {
 public:
  static constexpr int kSize = kPackSize<T>;

  int64_t row;    // May be past the last: the thread then holds nothing, but still reduces.
  int64_t start;  // The first column of this block's part,
  int count;      // and how many it has.
  int part;
  int member;  // This thread's place among those that share the part.

  __device__ __forceinline__ explicit RowShare(const RowTiling& tiling)
      : step_(tiling.threads * kSize) {
    const unsigned threads = tiling.threads, parts = tiling.parts;
    if (parts == 1) {
      const unsigned group = thread_quotient(threadIdx.x, threads);
      row = int64_t{blockIdx.x} * thread_quotient(blockDim.x, threads) + group;
      member = threadIdx.x - group * threads;
      part = 0;
    } else {
      row = blockIdx.x / parts;
      member = threadIdx.x;
      part = blockIdx.x % parts;
    }
    start = int64_t{part} * tiling.span;
    count = static_cast<int>(min(int64_t{tiling.span}, tiling.width - start));
    first_ = offset_ = member * kSize;
    limit_ = count;
    if constexpr (kRagged) {
      // The last pack goes first, so that both partial packs are in slot 0.
      const int phase = static_cast<int>(row * tiling.width & (kSize - 1));
      limit_ = ((phase + count - 1) & -kSize) - phase;
      offset_ -= kSize + phase;
      first_ = member == 0 ? limit_ : offset_;
    }
    live_ = row < tiling.rows;
  }

  // The thread keeps its columns, so the new row must start as far into a pack as the old one.
  __device__ __forceinline__ void move_to(int64_t new_row, const RowTiling& tiling) {
    row = new_row;
    live_ = row < tiling.rows;
    // Or the compiler keeps each slot's addresses in registers from row to row.
    asm volatile("" : "+r"(offset_), "+r"(first_), "+r"(step_));
  }

  // Of the slot's first element, from `start`. Negative for the head of a ragged row.
  __device__ __forceinline__ int offset(int slot) const {
    return slot == 0 ? first_ : offset_ + slot * step_;
  }

  __device__ __forceinline__ int64_t column(int slot) const { return start + offset(slot); }

  // Whether the slot has columns, whatever the row.
  __device__ __forceinline__ bool covers(int slot) const { return offset_ + slot * step_ < limit_; }

  __device__ __forceinline__ bool holds(int slot) const { return live_ && covers(slot); }

  // Whether an element of a covered slot is in the part.
  __device__ __forceinline__ bool inside(int slot, int index) const {
    return !kRagged || slot > 0 || static_cast<unsigned>(first_ + index) < unsigned(count);
  }

  // Calls `visit(slot)` for each pack that the thread holds.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) {
      if (holds(slot)) visit(slot);
    }
  }

  // Calls `visit(index)` for each element of a held pack that is in the part.
  template <class Visit>
  __device__ __forceinline__ void for_each_in(int slot, Visit visit) const {
#pragma unroll
    for (int index = 0; index < kSize; ++index) {
      if (inside(slot, index)) visit(index);
    }
  }

  // Calls `visit(slot, index)` for each element that the thread holds.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_pack([&](int slot) { for_each_in(slot, [&](int index) { visit(slot, index); }); });
  }

  // `source` is where this part of the row starts. A slot that is not held gives zeros.
  __device__ __forceinline__ Pack<T> load(const T* source, int slot) const {
    return holds(slot) ? load_streaming(source + offset(slot)) : Pack<T>{};
  }

  __device__ __forceinline__ void load(const Rows& tensor, Pack<T> (&packs)[kPacks]) const {
    const T* source = part_of(tensor, row);
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) packs[slot] = load(source, slot);
  }

  // Where this part of the row starts in a dense tensor.
  __device__ __forceinline__ T* part_of(void* dense, const RowTiling& tiling) const {
    return computed_once(static_cast<T*>(dense) + row * tiling.width + start);
  }

  __device__ __forceinline__ const T* part_of(const Rows& tensor, int64_t any_row) const {
    return computed_once(tensor.row<T>(any_row) + start);
  }

  // `destination` comes from `part_of`, and the slot is held.
  __device__ __forceinline__ void store(T* destination, int slot, const Pack<T>& pack) const {
    destination += offset(slot);
    if (inside(slot, 0) && inside(slot, kSize - 1)) {
      const uint4 bits = bits_as<uint4>(pack);
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "r"(bits.x),
                   "r"(bits.y), "r"(bits.z), "r"(bits.w));
    } else {
      for_each_in(slot, [&](int index) {
        if constexpr (Pack<T>::kPaired) {
          const auto half = static_cast<uint16_t>(pack.words[index / 2] >> index % 2 * 16);
          destination[index] = bits_as<T>(half);
        } else {
          destination[index] = pack.words[index];
        }
      });
    }
  }

 private:
  int step_, offset_, first_, limit_;
  bool live_;
};

}  // namespace hpc
