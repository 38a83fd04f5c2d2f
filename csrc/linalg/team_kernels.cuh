// Kernels in which a team works on a matrix in shared memory.
#pragma once

#include "core/launch.cuh"
#include "linalg/cholesky.cuh"
#include "linalg/lu.cuh"
#include "linalg/transfer.cuh"

namespace hpc::linalg {

constexpr int kMostThreads = kMostWarps * kWarpSize;
// Where shared memory limits the resident warps, ptxas may spend registers on loading early.
template <int kTeam>
constexpr int kLeastTeamBlocks = kTeam == 0 || kTeam > 64 ? 3 : 0;

template <class T>
struct Seat {
  Team team;
  int64_t job;
  Tile<T> matrix, sides;
  int* pivots;
};

// A team past the end repeats the last job, since it must keep step with its warp. A kTeam
// of 0 leaves the size and the pitch to run time.
template <class T, int kTeam>
__device__ __forceinline__ Seat<T> take_seat(const Work& work) {
  extern __shared__ __align__(16) unsigned char shared[];
  const Tiling& tiling = work.tiling;
  const int size = kTeam ? kTeam : tiling.team;
  const int index = kTeam > kWarpSize ? 0
                    : kTeam           ? threadIdx.x / size
                                      : thread_quotient(threadIdx.x, size);
  uint32_t address = sm80::shared_address(shared) + index * tiling.footprint * sizeof(T);
  sm80::compute_now(address);
  T* own = static_cast<T*>(__cvta_shared_to_generic(address));
  return {{size, int(threadIdx.x) - index * size},
          min(int64_t{blockIdx.x} * work.teams + index, work.jobs - 1),
          {own, kTeam ? kTeam + Run<T>::kSize : tiling.pitch},
          {own + tiling.sides_offset, tiling.sides_pitch},
          reinterpret_cast<int*>(own + tiling.pivots_offset)};
}

template <class T, int kTeam>
__global__ void __launch_bounds__(kMostThreads, kLeastTeamBlocks<kTeam>)
    team_cholesky(const Work work) {
  const Seat<T> seat = take_seat<T, kTeam>(work);
  const Job<T> job = job_at<T, false>(work, seat.job);
  await_prior_kernels();
  start_load(seat.team, job.matrix, Part::kLower, seat.matrix);
  await_loads(seat.team);
  const int info = cholesky(seat.team, seat.matrix, job.matrix.rows);
  if (seat.team.rank == 0) work.info[job.item] = info;
  store<true>(seat.team, seat.matrix, job.result);
}

template <class T, int kTeam>
__global__ void __launch_bounds__(kMostThreads, kLeastTeamBlocks<kTeam>) team_lu(const Work work) {
  const Seat<T> seat = take_seat<T, kTeam>(work);
  const Job<T> job = job_at<T, false>(work, seat.job);
  const int rows = job.matrix.rows, columns = job.matrix.columns, rank = seat.team.rank;
  await_prior_kernels();
  start_load(seat.team, job.matrix, Part::kWhole, seat.matrix);
  await_loads(seat.team);
  const bool pivoting = work.problem.task == Task::kLu;
  const int info = lu(seat.team, seat.matrix, rows, columns, pivoting, seat.pivots);
  if (rank == 0) work.info[job.item] = info;
  const int steps = min(rows, columns);
  if (rank < steps) work.pivots[job.item * steps + rank] = seat.pivots[rank] + 1;
  store<false>(seat.team, seat.matrix, job.result);
}

// A pivot outside the matrix turns the column into NaN.
template <class T>
__device__ __forceinline__ void swap_rows(Tile<T> tile, int column, const int* pivots, int n,
                                          bool backwards) {
  bool valid = true;
#pragma unroll 2
  for (int step = 0; step < n; ++step) {
    const int row = backwards ? n - 1 - step : step;
    const unsigned other = pivots[row];
    valid &= other < n;
    exchange(tile(row, column), tile(other < n ? other : row, column));
  }
#pragma unroll 1
  for (int row = 0; !valid && row < n; ++row) tile(row, column) = T{NAN};
}

// Every thread of the team calls this.
template <bool kUpper, int kTeam, class T>
__device__ __forceinline__ void substitute(const Seat<T>& seat, int n, int sides, bool unit,
                                           bool by_rows) {
  // Large matrices leave few warps, which must then hide their own latency.
  constexpr int kUnroll = kTeam == 0 || kTeam > 64 ? 4 : 1;
  if ((kTeam == 0 || kTeam > kWarpSize) && by_rows) {
    seat.team.sync();
#pragma unroll 1
    for (int side = 0; side < sides; ++side) {
      substitute_by_rows<kUpper>(seat.team, seat.matrix, n, unit, seat.sides, side);
    }
  } else if (seat.team.rank < sides) {
    substitute<kUpper, kUnroll>(seat.matrix, n, unit, seat.sides, seat.team.rank);
  }
}

template <class T, int kTeam, bool kFactors>
__global__ void __launch_bounds__(kMostThreads, kLeastTeamBlocks<kTeam>)
    team_solve(const Work work) {
  const Seat<T> seat = take_seat<T, kTeam>(work);
  const Job<T> job = job_at<T, true>(work, seat.job);
  const Steps& steps = work.steps;
  const Tile<T> matrix = seat.matrix;
  const int n = job.matrix.rows, rank = seat.team.rank;
  await_prior_kernels();
  start_load(seat.team, job.matrix, steps.stored, matrix);
  start_load(seat.team, job.sides, Part::kWhole, seat.sides);
  if (!kFactors && work.pivots && rank < n)
    seat.pivots[rank] = work.pivots[job.item * n + rank] - 1u;
  await_loads(seat.team);

  if constexpr (kFactors) {
    const int info = lu(seat.team, matrix, n, n, true, seat.pivots);
    if (rank == 0) work.info[job.item] = info;
  } else if (steps.mirrors && rank < n) {
    const bool from_lower = steps.stored == Part::kLower;
    const int begin = from_lower ? rank + 1 : 0, end = from_lower ? n : rank;
#pragma unroll 4
    for (int k = begin; k < end; ++k) matrix(rank, k) = conjugate(matrix(k, rank));
    if constexpr (kIsComplex<T>) {
      if (!from_lower) matrix(rank, rank) = conjugate(matrix(rank, rank));
    }
  }
  if (steps.backward && rank < n) {
#pragma unroll 1
    for (int k = n; k % kPanel != 0; ++k) matrix(rank, k) = T{};
  }
  seat.team.sync();

  const int sides = job.sides.columns;
  const bool has_side = rank < sides, by_rows = work.tiling.by_rows;
  if (has_side && steps.swaps_before) swap_rows(seat.sides, rank, seat.pivots, n, false);
  if (steps.forward) substitute<false, kTeam>(seat, n, sides, steps.unit_lower, by_rows);
  if (kIsComplex<T> && steps.mirrors) {  // The two triangles share the diagonal.
    seat.team.sync();
    if (rank < n) matrix(rank, rank) = conjugate(matrix(rank, rank));
    seat.team.sync();
  }
  if (steps.backward) substitute<true, kTeam>(seat, n, sides, steps.unit_upper, by_rows);
  if (has_side && steps.swaps_after) swap_rows(seat.sides, rank, seat.pivots, n, true);
  seat.team.sync();
  store<false>(seat.team, seat.sides, job.result);
}

}  // namespace hpc::linalg
