// Moves a pack to or from global memory in one instruction. In branches that are alike, the
// compiler splits `Pack::load` and `Pack::store` into words.
#pragma once

#include "device/row_share.cuh"

namespace hpc::probability {

template <class T, int kSize>
__device__ __forceinline__ void load_whole(const T* address, Pack<T, kSize>& pack) {
  if constexpr (sizeof(pack) == 16) {
    pack = load_streaming(address);
  } else if constexpr (sizeof(pack) == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                 : "=r"(pack.words[0]), "=r"(pack.words[1])
                 : "l"(address));
  } else {
    pack = Pack<T, kSize>::load(address);
  }
}

template <class T, int kSize>
__device__ __forceinline__ void store_whole(T* address, const Pack<T, kSize>& pack) {
  if constexpr (sizeof(pack) == 16) {
    __stwb(reinterpret_cast<uint4*>(address), bits_as<uint4>(pack));
  } else if constexpr (sizeof(pack) == 8) {
    __stwb(reinterpret_cast<uint2*>(address), bits_as<uint2>(pack));
  } else {
    pack.store(address);
  }
}

}  // namespace hpc::probability
