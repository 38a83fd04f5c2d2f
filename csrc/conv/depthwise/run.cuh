// With channels first, some whole planes, or some whole rows of one, are a single run of memory. It
// passes through shared memory as it is, so planes of any width move in aligned packs.
#pragma once

#include "conv/depthwise/cursor.cuh"
#include "conv/depthwise/packs.cuh"

namespace hpc::conv::depthwise {

// The rows [top, bottom) of `planes` planes. In shared memory they keep their offset within a pack.
template <class T>
struct Run {
  T* aligned;
  T* shared;
  int skipped, end, top, bottom, width;

  __device__ Run(T* plane, void* room, int planes, int first_row, int rows, int height, int width)
      : shared(static_cast<T*>(room)), width(width) {
    top = min(max(first_row, 0), height), bottom = max(min(first_row + rows, height), top);
    T* start = plane + top * width;
    skipped = reinterpret_cast<uintptr_t>(start) % 16 / sizeof(T);
    aligned = start - skipped;
    end = bottom > top ? skipped + planes * (bottom - top) * width : 0;
  }

  __device__ __forceinline__ void fetch(int member, int members) const {
#pragma unroll 2
    for (int i = member * kPackSize<T>; i < end; i += members * kPackSize<T>) {
      sm80::copy_pack(sm80::shared_address(shared + i), aligned + i);
    }
  }

  template <bool kFuses>
  __device__ __forceinline__ void store(const Task& task, int member, int members) const {
#pragma unroll 1
    for (int i = member * kPackSize<T>; i < end; i += members * kPackSize<T>) {
      store_finished<kFuses>(task, Pack<T>::load(shared + i), aligned + i, skipped - i, end - i);
    }
  }

  template <int kCount>
  __device__ auto cursor(int plane, int row, int column) const {
    const T* at = shared + skipped + (plane * (bottom - top) + row - top) * width + column;
    return Cursor<InShared, kCount>({sm80::shared_address(at), width * int{sizeof(T)}}, row - top,
                                    bottom - top, column, width);
  }
};

}  // namespace hpc::conv::depthwise
