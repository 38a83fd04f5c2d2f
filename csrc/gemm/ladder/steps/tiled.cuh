// The block copies a square of each factor into shared memory, where 32 threads use each value.
#pragma once

#include "gemm/ladder/sum.cuh"

namespace hpc::ladder {

constexpr int kSide = 32;

// The padding spreads the rows over the memory's banks.
struct alignas(16) Square {
  float values[kSide][kSide + 4];
};

// Carries one value for each thread from a factor to a square, with coalesced loads.
template <class T>
class SquareCopy {
 public:
  __device__ explicit SquareCopy(const Factor<T>& factor)
      : factor_(factor),
        row_(factor.is_k_major() ? threadIdx.x / kSide : threadIdx.x % kSide),
        k_(factor.is_k_major() ? threadIdx.x % kSide : threadIdx.x / kSide) {}

  // The value is not converted yet, since that would wait for it.
  __device__ void load(int first_k) {
    const int k = first_k + k_;
    value_ = row_ < factor_.rows && k < factor_.depth ? *factor_.address(row_, k) : T{};
  }
  __device__ void store(Square& square) const {
    square.values[row_][k_] = static_cast<float>(value_);
  }

 private:
  Factor<T> factor_;
  int row_, k_;
  T value_;
};

// The sum of the thread's own element.
template <class T>
struct SquareSum {
  int row = threadIdx.x / kSide, column = threadIdx.x % kSide;
  float settled = 0, recent = 0;

  __device__ void add(const Square& a, const Square& b) {
#pragma unroll
    for (int k = 0; k < kSide; ++k) recent += a.values[row][k] * b.values[column][k];
  }
  __device__ void settle() { ladder::settle<T>(settled, recent); }
  __device__ void write(const Share<T>& share) const { share.write(row, column, settled + recent); }
};

template <class T>
struct Tiled {
  static constexpr int kRows = kSide, kColumns = kSide, kThreads = kRows * kColumns;
  struct Shared {
    Square a, b;
  };

  static __device__ void run(const Share<T>& share, Shared& shared) {
    SquareCopy<T> a(share.a), b(share.b);
    SquareSum<T> sum;
    for (int k = 0; k < share.depth(); k += kSide) {
      a.load(k);
      b.load(k);
      a.store(shared.a);
      b.store(shared.b);
      __syncthreads();
      sum.add(shared.a, shared.b);
      sum.settle();
      __syncthreads();
    }
    sum.write(share);
  }
};

}  // namespace hpc::ladder
