// Ampere's instructions for matrix products, which every later card has too.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/pack.cuh"

namespace hpc::sm80 {

constexpr int kPackBytes = 16;

// In place of a factor's type: fp32 in memory, rounded to TF32 for the product.
struct tf32 {};

template <class T>
using Stored = std::conditional_t<std::is_same_v<T, tf32>, float, T>;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Has the compiler work a value out here, where there is time, and not where it is first used.
template <class Value>
__device__ __forceinline__ void compute_now(Value& value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

// Starts copying an aligned pack, or zeros if it does not exist.
__device__ __forceinline__ void copy_pack(uint32_t target, const void* source, bool exists = true,
                                          bool wanted = true) {
  asm volatile(
      "{ .reg .pred absent, p; setp.eq.b32 absent, %2, 0; setp.ne.b32 p, %3, 0;\n"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(target),
      "l"(source), "r"(int{exists}), "r"(int{wanted})
      : "memory");
}

// Reads only the pack's first `bytes`, and the rest become zero. It takes five more instructions.
// It goes through L1, since short lines share their sectors and would all queue at one slice of L2.
__device__ __forceinline__ void copy_pack_start(uint32_t target, const void* source, int bytes,
                                                bool wanted = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
      "@p cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(target),
      "l"(source), "r"(bytes), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the thread's last kPending groups.
template <int kPending>
__device__ __forceinline__ void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// As one predicated instruction. Given an `if`, the compiler branches, or splits a wide store.
template <class Bits>
__device__ __forceinline__ void store_if(bool wanted, void* target, const Bits& bits) {
#define HPC_STORE(type, values, ...)                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], " values \
               "; }" ::"r"(int{wanted}),                                                   \
               "l"(target), __VA_ARGS__)
  if constexpr (sizeof(Bits) == 2) {
    HPC_STORE("b16", "%2", "h"(bits));
  } else if constexpr (sizeof(Bits) == 4) {
    HPC_STORE("b32", "%2", "r"(bits));
  } else if constexpr (sizeof(Bits) == 8) {
    HPC_STORE("v2.b32", "{%2, %3}", "r"(bits.x), "r"(bits.y));
  } else {
    HPC_STORE("v4.b32", "{%2, %3, %4, %5}", "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
  }
#undef HPC_STORE
}

// A lane's share of four matrices, each 8 lines of 16 bytes.
using Fragment = Pack<uint32_t, 4>;

// Lane l gives the address of line l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ Fragment load_matrices(uint32_t line) {
  Fragment f;
#define HPC_LDMATRIX(order)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])    \
               : "r"(line)                                                                 \
               : "memory")
  if constexpr (kTransposed) {
    HPC_LDMATRIX(".trans");
  } else {
    HPC_LDMATRIX("");
  }
#undef HPC_LDMATRIX
  return f;
}

// Adds a 16 x 8 product, 32 bytes deep. Lane l has the columns 2 * (l % 4) and the next one, in row
// l / 4 and then in row l / 4 + 8.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const Fragment& a, uint32_t b_first,
                                             uint32_t b_second) {
#define HPC_MMA(shape, type)                                                              \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                             \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b_first), \
        "r"(b_second))
  if constexpr (std::is_same_v<T, bf16>) {
    HPC_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, fp16>) {
    HPC_MMA("m16n8k16", "f16");
  } else {
    static_assert(std::is_same_v<T, tf32>);
    HPC_MMA("m16n8k8", "tf32");
  }
#undef HPC_MMA
}

// The tensor cores truncate, so adding half of TF32's last place rounds. cvt.rna takes twice the
// instructions, and an integer addition would turn NaN into zero.
__device__ __forceinline__ uint32_t rounded_to_tf32(uint32_t bits) {
  const float leading_power = __uint_as_float(bits & 0xff800000u);
  return __float_as_uint(fmaf(leading_power, 0x1p-11f, __uint_as_float(bits)));
}

}  // namespace hpc::sm80
