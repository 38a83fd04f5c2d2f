// A matrix in shared memory, and the threads that work on it.
#pragma once

#include "linalg/scalar.cuh"

namespace hpc::linalg {

// The algorithms advance by this many rows or columns, which a thread holds in registers.
constexpr int kPanel = 8;

// A whole block, or an aligned group of 8, 16 or 32 lanes. The teams of a warp run in step.
struct Team {
  int size, rank;

  __device__ __forceinline__ void sync() const {
    if (size > 32) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }
};

// 16 aligned bytes of a row.
template <class T>
struct alignas(16) Run {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// Row-major, with room for whole panels both ways; what the padding holds does not matter. Rows
// start on 16-byte boundaries, and an odd number of Runs in `pitch` avoids bank conflicts.
template <class T>
struct Tile {
  T* data;
  int pitch;

  __device__ __forceinline__ T& operator()(int row, int column) const {
    return data[row * pitch + column];
  }

  // In both, `column` and kCount are multiples of a Run.
  template <int kCount>
  __device__ __forceinline__ void read(int row, int column, T (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += Run<T>::kSize) {
      const Run<T> run = *reinterpret_cast<const Run<T>*>(&(*this)(row, column) + i);
#pragma unroll
      for (int j = 0; j < Run<T>::kSize; ++j) values[i + j] = run.values[j];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void write(int row, int column, const T (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += Run<T>::kSize) {
      Run<T> run;
#pragma unroll
      for (int j = 0; j < Run<T>::kSize; ++j) run.values[j] = values[i + j];
      // The compiler would split a plain assignment into a store for each element.
      unsigned words[4];
      memcpy(words, &run, sizeof(run));
      const unsigned address = __cvta_generic_to_shared(&(*this)(row, column) + i);
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  }
};

// Takes from sums[i] the product of row `first + i` and a vector, over the columns [begin, end).
// `fetch(column, values)` gives a Run's worth of the vector.
template <bool kConjugates, int kUnroll = 1, class T, class Fetch>
__device__ __forceinline__ void subtract_row_products(T (&sums)[kPanel], Tile<T> tile, int first,
                                                      int begin, int end, Fetch fetch) {
  constexpr int kRun = Run<T>::kSize;
#pragma unroll kUnroll
  for (int column = begin; column < end; column += kRun) {
    T vector[kRun];
    fetch(column, vector);
#pragma unroll
    for (int i = 0; i < kPanel; ++i) {
      T row[kRun];
      tile.read(first + i, column, row);
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        sums[i] = minus_product(sums[i], kConjugates ? conjugate(row[k]) : row[k], vector[k]);
      }
    }
  }
}

}  // namespace hpc::linalg
