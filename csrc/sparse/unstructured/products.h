// Products of a matrix in compressed rows with dense ones. Nobody need have checked the indices:
// bad ones give NaN or arbitrary values, and never an access outside the tensors.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"

namespace hpc::sparse {

// Of 64 bits, only the low half is read.
struct Indices {
  const int* data;
  int stride;  // 1 or 2.
};

// No size is zero, or within a tile of 2^31.
struct Pattern {
  Indices starts, columns;
  int rows, width, entries;
};

// A team of lanes takes a dense row, a pack a lane. A longer row is cut into chunks.
struct DenseRows {
  int width, pack, team;
  DType dtype;
};

// The work is a path with a step for each entry, and one for the end of each row. A cut says how
// many rows have ended before a multiple of this many steps.
constexpr int kCutSteps = 256;

// Each tile's columns in rising order, and the place of each among the tile's entries. Or null.
struct SortedTiles {
  const int* columns;
  const uint16_t* places;
};

// out = matrix @ dense
struct BalancedParams {
  Pattern pattern;
  const void* values;
  const int* order;  // Of the entries' values, or null.
  int* cuts;         // One more than the path has runs of kCutSteps.
  bool finds_cuts;
  Rows dense;
  void* out;
  float* edges;  // [tiles][2][width]
  DenseRows rows;
  int tile_cuts;
  SortedTiles sorted;
};

void multiply_balanced(const Context& context, const BalancedParams& params);

// sums += matrix.T @ dense, atomically.
struct ScatterParams {
  Pattern pattern;
  const void* values;
  Rows dense;
  float* sums;
  DenseRows rows;
};

void multiply_scattered(const Context& context, const ScatterParams& params);

// out = left @ right.T at the pattern's entries.
struct SampledParams {
  Pattern pattern;
  Rows left, right;
  void* out;
  DenseRows rows;
};

void multiply_sampled(const Context& context, const SampledParams& params);

}  // namespace hpc::sparse
