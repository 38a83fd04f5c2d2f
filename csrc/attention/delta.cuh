// A row's delta: sum(grad * out) - lse_grad. Four lanes share a row, as they do a row of scores.
#pragma once

#include "attention/scores.cuh"

namespace hpc::attention {

struct DeltaTensors {
  Heads out, grad;
  const float* lse_grad;
  float* deltas;

  static __host__ __device__ DeltaTensors of(const BackwardCall& call) {
    return {call.forward.out, call.grad, call.lse_grad, call.deltas};
  }
};

// Of a lane's first row. `left` counts the rows from it on, and `index` is as in `lse`.
struct DeltaRows {
  int batch, head, row, left;
  int64_t index;
};

// For a whole warp: finds and stores those of kRows rows, 8 apart, with kBatch packs of each in
// flight.
template <class T, int kBatch, int kRows>
__device__ __forceinline__ void find_deltas(float (&deltas)[kRows], const DeltaTensors& tensors,
                                            DeltaRows rows, int depth) {
  constexpr int kLanes = 4, kStep = kLanes * kPackSize<T>;
  const int own = threadIdx.x % kLanes;
  const T *out = tensors.out.row<T>(rows.batch, rows.head, rows.row),
          *grad = tensors.grad.row<T>(rows.batch, rows.head, rows.row);
#pragma unroll
  for (float& delta : deltas) delta = 0.0f;
#pragma unroll 1
  for (int first = 0; first < depth; first += kBatch * kStep) {
    Pack<T> outs[kRows * kBatch] = {}, grads[kRows * kBatch] = {};
#pragma unroll
    for (int i = 0; i < kRows * kBatch; ++i) {
      const int below = i / kBatch * 8, column = first + own * kPackSize<T> + i % kBatch * kStep;
      if (below < rows.left && column < depth) {
        outs[i] = Pack<T>::load(out + below * tensors.out.row_stride + column);
        grads[i] = Pack<T>::load(grad + below * tensors.grad.row_stride + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * kBatch; ++i) {
      float part = 0.0f;
#pragma unroll
      for (int j = 0; j < kPackSize<T>; ++j) part = fmaf(outs[i][j], grads[i][j], part);
      deltas[i / kBatch] += part;
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool exists = 8 * i < rows.left;
    deltas[i] = join_in_row(deltas[i], [](float a, float b) { return a + b; });
    if (exists && tensors.lse_grad) deltas[i] -= tensors.lse_grad[rows.index + 8 * i];
    if (exists && own == 0) tensors.deltas[rows.index + 8 * i] = deltas[i];
  }
}

}  // namespace hpc::attention
