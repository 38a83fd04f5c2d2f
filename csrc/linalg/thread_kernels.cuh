// Kernels in which one thread keeps a square matrix of up to 4 x 4 in its registers.
#pragma once

#include "core/launch.cuh"
#include "linalg/cholesky.cuh"
#include "linalg/job.cuh"
#include "linalg/lu.cuh"

namespace hpc::linalg {

constexpr int kTiny = 4;
constexpr int kTinyThreads = 128;

template <class T>
using Square = T[kTiny][kTiny];

template <class T>
__device__ __forceinline__ void transpose(Square<T>& a) {
#pragma unroll
  for (int i = 0; i < kTiny; ++i) {
#pragma unroll
    for (int j = 0; j < i; ++j) exchange(a[i][j], a[j][i]);
  }
}

template <class T>
__device__ __forceinline__ bool has_full_rows(Matrix<T> matrix) {
  return matrix.rows == kTiny && matrix.columns == kTiny && matrix.has_runs();
}

// Pads with zeros.
template <class T>
__device__ __forceinline__ void load(Matrix<const T> source, Square<T>& a) {
  const auto load_rows = [&](Matrix<const T> rows) {
#pragma unroll
    for (int i = 0; i < kTiny; ++i) {
      Tile<T>{const_cast<T*>(rows.data) + i * rows.row_stride}.read(0, 0, a[i]);
    }
  };
  if (has_full_rows(source)) return load_rows(source);
  if (has_full_rows(source.transposed())) {
    load_rows(source.transposed());
    return transpose(a);
  }
#pragma unroll
  for (int i = 0; i < kTiny; ++i) {
#pragma unroll
    for (int j = 0; j < kTiny; ++j) {
      const bool exists = i < source.rows && j < source.columns;
      a[i][j] = exists ? source.data[i * source.row_stride + j * source.column_stride] : T{};
    }
  }
}

// Leaves `a` in any order.
template <class T>
__device__ __forceinline__ void store(Square<T>& a, Matrix<T> target) {
  if (target.row_stride == 1) {
    transpose(a);
    target = target.transposed();
  }
  const bool is_full = has_full_rows(target);
#pragma unroll
  for (int i = 0; i < kTiny; ++i) {
    T* row = target.data + i * target.row_stride;
    if (is_full) {
#pragma unroll
      for (int j = 0; j < kTiny; j += Run<T>::kSize) {
        Run<T> run;
#pragma unroll
        for (int k = 0; k < Run<T>::kSize; ++k) run.values[k] = a[i][j + k];
        __stwb(reinterpret_cast<uint4*>(row + j), bits_as<uint4>(run));
      }
    } else {
#pragma unroll
      for (int j = 0; j < kTiny; ++j) {
        if (i < target.rows && j < target.columns) row[j] = a[i][j];
      }
    }
  }
}

__device__ __forceinline__ int64_t thread_job() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// A warp's factors are neighbours in memory, and leave through shared memory in whole lines.
// All lanes call this, so one past the end repeats the last job. Leaves `a` in any order.
template <class T>
__device__ __forceinline__ void store_factors(Square<T>& a, const Work& work) {
  constexpr int kFull = kTiny * kTiny, kRun = Run<T>::kSize, kPitch = kFull + kRun;
  __shared__ Run<T> staged[kTinyThreads * kPitch / kRun];
  const int lane = threadIdx.x % kWarpSize, n = work.problem.rows;
  const Tile<T> tile{reinterpret_cast<T*>(staged) + (threadIdx.x - lane) * kPitch, kPitch};
  const int64_t first = thread_job() - lane;
  const int count = max(min(work.jobs - first, int64_t{kWarpSize}), int64_t{0}) * n * n;
  T* target = static_cast<T*>(work.result) + first * n * n;
  if (work.layout.result.row == 1) transpose(a);
  if (n == kTiny) {
#pragma unroll
    for (int i = 0; i < kTiny; ++i) tile.write(lane, i * kTiny, a[i]);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kFull / kRun; ++step) {
      const int at = (step * kWarpSize + lane) * kRun;
      const uint4 run = *reinterpret_cast<const uint4*>(&tile(at / kFull, at % kFull));
      if (at < count) __stwb(reinterpret_cast<uint4*>(target + at), run);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kTiny - 1; ++i) {
#pragma unroll
      for (int j = 0; j < kTiny - 1; ++j) {
        if (i < n && j < n) tile.data[(lane * n + i) * n + j] = a[i][j];
      }
    }
    __syncwarp();
#pragma unroll 3
    for (int at = lane; at < count; at += kWarpSize) target[at] = tile.data[at];
  }
}

template <class T>
__global__ void __launch_bounds__(kTinyThreads, 1) thread_cholesky(const Work work) {
  await_prior_kernels();
  const Job<T> job = job_at<T, false>(work, min(thread_job(), work.jobs - 1));
  Square<T> a;
  load(job.matrix, a);
  Real<T> reciprocals[kTiny];
  work.info[job.item] = cholesky(a, reciprocals, job.matrix.rows);
#pragma unroll
  for (int i = 0; i < kTiny; ++i) {
#pragma unroll
    for (int j = i + 1; j < kTiny; ++j) a[i][j] = T{};
  }
  store_factors(a, work);
}

template <class T>
__global__ void __launch_bounds__(kTinyThreads, 1) thread_lu(const Work work) {
  await_prior_kernels();
  const Job<T> job = job_at<T, false>(work, min(thread_job(), work.jobs - 1));
  const int n = job.matrix.rows;
  Square<T> a;
  load(job.matrix, a);
  int pivots[kTiny];
  work.info[job.item] = lu(a, n, work.problem.task == Task::kLu, pivots);
  int32_t* target = work.pivots + job.item * n;
  if (n == kTiny) {
    __stwb(reinterpret_cast<int4*>(target),
           make_int4(pivots[0] + 1, pivots[1] + 1, pivots[2] + 1, pivots[3] + 1));
  } else {
#pragma unroll
    for (int i = 0; i < kTiny - 1; ++i) {
      if (i < n) target[i] = pivots[i] + 1;
    }
  }
  store_factors(a, work);
}

template <bool kBackwards, class T>
__device__ __forceinline__ void swap_rows(T (&x)[kTiny], const int (&pivots)[kTiny]) {
#pragma unroll
  for (int step = 0; step < kTiny; ++step) {
    const int row = kBackwards ? kTiny - 1 - step : step;
#pragma unroll
    for (int other = 0; other < kTiny; ++other) {
      if (other != row) exchange(x[row], x[other], pivots[row] == other);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kTinyThreads, 1) thread_solve(const Work work) {
  await_prior_kernels();
  if (thread_job() >= work.jobs) return;
  const Job<T> job = job_at<T, true>(work, thread_job());
  const Steps& steps = work.steps;
  const int n = job.matrix.rows;
  Square<T> a, sides;
  load(job.matrix, a);
  load(job.sides.transposed(), sides);

  int pivots[kTiny] = {0, 1, 2, 3};
  bool valid = true;
  if (work.problem.task == Task::kSolve) {
    work.info[job.item] = lu(a, n, true, pivots);
  } else if (work.pivots) {
#pragma unroll
    for (int i = 0; i < kTiny; ++i) {
      if (i >= n) continue;
      pivots[i] = work.pivots[job.item * n + i] - 1u;
      valid &= unsigned(pivots[i]) < n;
    }
  }
  const bool mirrors_lower = steps.mirrors && steps.stored == Part::kLower;
  const bool mirrors_upper = steps.mirrors && steps.stored == Part::kUpper;
  const auto rows = [&](bool adjoint) {
    return [&, adjoint](int i, auto& row) {
#pragma unroll
      for (int j = 0; j < kTiny; ++j) row[j] = adjoint ? conjugate(a[j][i]) : a[i][j];
    };
  };
#pragma unroll
  for (int side = 0; side < kTiny; ++side) {
    if (side >= job.sides.columns) continue;
    auto& x = sides[side];
    if (steps.swaps_before) swap_rows<false>(x, pivots);
    if (steps.forward) substitute<false>(x, n, steps.unit_lower, rows(mirrors_upper));
    if (steps.backward) substitute<true>(x, n, steps.unit_upper, rows(mirrors_lower));
    if (steps.swaps_after) swap_rows<true>(x, pivots);
#pragma unroll
    for (int i = 0; i < kTiny; ++i) x[i] = valid ? x[i] : T{NAN};
  }
  store(sides, job.result.transposed());
}

}  // namespace hpc::linalg
