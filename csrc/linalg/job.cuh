// What a team or a lone thread has to do: its matrices in global memory, and the steps of a solve.
#pragma once

#include "linalg/linalg.h"
#include "linalg/scalar.cuh"

namespace hpc::linalg {

enum class Part { kWhole, kLower, kUpper };

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;
  int rows, columns;

  __device__ __forceinline__ Matrix transposed() const {
    return {data, column_stride, row_stride, columns, rows};
  }

  // Whether each row is a whole number of aligned 16-byte runs.
  __device__ __forceinline__ bool has_runs() const {
    const auto bits = reinterpret_cast<uintptr_t>(data) | (row_stride | columns) * sizeof(T);
    return column_stride == 1 && bits % 16 == 0;
  }
};

// A solve is a forward and a backward substitution, of which a triangle needs one.
struct Steps {
  bool forward, backward;
  bool unit_lower, unit_upper;
  bool swaps_before, swaps_after;
  bool mirrors;  // The other triangle is the adjoint of the stored one.
  Part stored;
};

inline Steps steps_of(Task task) {
  using enum Task;
  const bool lower = task == kLower || task == kUnitLower;
  const bool upper = task == kUpper || task == kUnitUpper;
  const bool plain_lu = task == kSolve || task == kLuSolve;
  return {.forward = !upper,
          .backward = !lower,
          .unit_lower = task == kUnitLower || plain_lu,
          .unit_upper = task == kUnitUpper || task == kTransposedLuSolve,
          .swaps_before = plain_lu,
          .swaps_after = task == kTransposedLuSolve,
          .mirrors = task == kLowerCholeskySolve || task == kUpperCholeskySolve,
          .stored = lower || task == kLowerCholeskySolve   ? Part::kLower
                    : upper || task == kUpperCholeskySolve ? Part::kUpper
                                                           : Part::kWhole};
}

// The parameters, and what the host works out from them.
struct Work : Params {
  Steps steps;
  int64_t shares;  // The jobs among which one matrix's right-hand sides are divided.
  int64_t jobs;
  int teams;  // In a block.
};

template <class T>
struct Job {
  int64_t item;  // In the batch.
  Matrix<const T> matrix, sides;
  Matrix<T> result;
};

template <class T, bool kSolves>
__device__ __forceinline__ Job<T> job_at(const Work& work, int64_t index) {
  const Problem& problem = work.problem;
  const int64_t item = kSolves && work.shares > 1 ? index / work.shares : index;
  const int64_t first = kSolves ? (index - item * work.shares) * work.tiling.sides : 0;
  const int width =
      kSolves ? min(problem.sides - first, int64_t{work.tiling.sides}) : problem.columns;
  const auto view = [&]<class E>(E* data, const Strides& strides, int64_t column, int columns) {
    return Matrix<E>{data + item * strides.batch + column * strides.column, strides.row,
                     strides.column, problem.rows, columns};
  };
  return {item, view(static_cast<const T*>(work.matrix), work.layout.matrix, 0, problem.columns),
          view(static_cast<const T*>(work.sides), work.layout.sides, first, width),
          view(static_cast<T*>(work.result), work.layout.result, first, width)};
}

}  // namespace hpc::linalg
