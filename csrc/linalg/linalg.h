// Factorisations and solves for batches of small matrices.
#pragma once

#include <cstdint>

#include "core/context.h"

namespace hpc::linalg {

// In the order of SCALARS in hpc_ops/linalg/planning.py.
enum class Scalar : int { kFp32, kFp64, kComplex64 };

// In the order of `Task` in hpc_ops/linalg/planning.py.
enum class Task : int {
  kCholesky,
  kLu,
  kLuUnpivoted,
  kSolve,  // Factors with pivoting, and keeps only the solution.
  kLower,
  kUpper,
  kUnitLower,
  kUnitUpper,
  kLowerCholeskySolve,
  kUpperCholeskySolve,
  kLuSolve,
  kTransposedLuSolve,  // The matrix is the transpose of the packed factors.
};

struct Strides {
  int64_t batch, row, column;
};

struct Problem {
  Scalar scalar;
  Task task;
  int64_t batch;
  int rows, columns;
  int64_t sides;  // The right-hand sides, which are columns.
};

// Lengths are in elements.
struct Tiling {
  int team;  // The threads that share a matrix. A lone thread keeps it in registers.
  int threads;
  int sides;  // The right-hand sides that one team takes.
  int pitch, sides_pitch;
  int sides_offset, pivots_offset;  // In the team's shared memory, which starts with the matrix.
  int footprint;
  bool by_rows;  // Whether a thread of a solve has a row, or else a right-hand side.
};

struct Layout {
  Strides matrix, sides, result;
};

struct Params {
  const void *matrix, *sides;
  void* result;     // The factors or the solution, with a row or a column stride of 1.
  int32_t* pivots;  // Dense, and counted from 1. Written by kLu and read by the LU solves.
  int32_t* info;
  Problem problem;
  Layout layout;
  Tiling tiling;
};

void run(const Context& context, const Params& params);

}  // namespace hpc::linalg
