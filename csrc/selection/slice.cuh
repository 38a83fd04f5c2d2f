// One slice of a top-k problem: where its input and its results lie.
#pragma once

#include <cstdint>

#include "selection/topk.h"

namespace hpc {

template <class T>
class Slice {
 public:
  __device__ __forceinline__ Slice(const TopK& problem, int64_t number) : problem_(problem) {
    const Slices& slices = problem.slices;
    input_ = static_cast<const T*>(problem.input);
    if (slices.inner == 1) {
      input_ += number * slices.outer_stride;
      first_result_ = number * problem.k;
    } else {
      const int64_t outer = number / slices.inner, inner = number % slices.inner;
      input_ += outer * slices.outer_stride + inner * slices.inner_stride;
      first_result_ = outer * problem.k * slices.inner + inner;
    }
  }

  __device__ __forceinline__ const T* input() const { return input_; }

  // A winner is read again, since a key keeps neither the sign of a zero nor the bits of a NaN.
  __device__ __forceinline__ T value(uint32_t index) const {
    return input_[index * problem_.slices.step];
  }

  __device__ __forceinline__ void write(int rank, uint32_t index, T value) const {
    const int64_t offset = first_result_ + rank * problem_.slices.inner;
    static_cast<T*>(problem_.values)[offset] = value;
    problem_.indices[offset] = index;
  }

  __device__ __forceinline__ void write(int rank, uint32_t index) const {
    write(rank, index, value(index));
  }

 private:
  const TopK& problem_;
  const T* input_;
  int64_t first_result_;
};

}  // namespace hpc
