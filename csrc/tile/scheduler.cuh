// Deals the tiles of a product to a persistent grid. A unit of work is a patch (one tile for each
// block of a cluster) with a range of K; cluster c takes units c, c + clusters, and so on. In a
// split last wave, one cluster takes each patch's first part, and those left over take the rest.
// Those have the lowest block indices, so they are running by the time that anyone waits for them.
#pragma once

#include <cutlass/fast_math.h>

#include <algorithm>

#include "core/rows.h"
#include "tile/params.h"

namespace hpc {

// A block's place in its cluster.
struct Seat {
  int rank, row, column;
};

struct Work {
  int batch, row, column;  // Of the tile's first element.
  int first_step, steps;   // Along K.
  int partial;             // The tile of the workspace that takes a later part's sum, or -1.
  int gathered = -1;       // For a first part, the tile that holds the second one's sum.
  // A tile that has moved back from an edge leaves so many to its neighbours.
  int skipped_rows = 0, skipped_columns = 0;
};

class Scheduler {
 public:
  // Each tile begins with the last `overlap` columns of the one before.
  Scheduler(const ProductSize& size, const Tiling& tiling, int step_depth, int overlap = 0)
      : tiling_(tiling),
        cluster_size_(tiling.cluster_m * tiling.cluster_n),
        cluster_rows_(tiling.cluster_m),
        last_row_(last_start(size.m, tiling.tile_m)),
        last_column_(last_start(size.n, tiling.tile_n)),
        column_step_(tiling.tile_n - overlap),
        column_limit_(std::max(size.n - overlap, 1)) {
    const int rows = ceil_div(size.m, tiling.tile_m * tiling.cluster_m);
    columns_ = ceil_div(column_limit_, column_step_ * tiling.cluster_n);
    const int band = std::min(tiling.band, rows);
    last_band_ = (rows - 1) / band;
    per_matrix_ = rows * columns_;
    per_band_ = band * columns_;
    band_rows_ = band;
    last_band_rows_ = rows - last_band_ * band;
    split_patches_ = std::max(tiling.split_patches, 1);
    whole_patches_ = size.batch * rows * columns_ - tiling.split_patches;
    units_ = whole_patches_ + tiling.split_patches * tiling.splits;
    steps_ = ceil_div(size.k, step_depth);
    split_steps_ = ceil_div(steps_ - tiling.first_steps, std::max(tiling.splits - 1, 1));
  }

  __host__ __device__ const Tiling& tiling() const { return tiling_; }
  __host__ __device__ int cluster_size() const { return cluster_size_.divisor; }
  __device__ bool tiles_overlap() const { return column_step_ < tiling_.tile_n; }

  // Between the workspace's tiles for one tile's parts.
  __host__ __device__ int part_stride() const { return tiling_.split_patches * cluster_size(); }

  __device__ int first_unit(int block) const {
    return tiling_.clusters - 1 - cluster_size_.divide(block);
  }

  __device__ Seat seat_of(int block) const {
    Seat seat;
    cluster_size_.divmod(seat.rank, block);
    seat.column = cluster_rows_.divmod(seat.row, seat.rank);
    return seat;
  }

  __device__ __forceinline__ Work work(int unit, const Seat& seat) const {
    Work work{.first_step = 0, .steps = steps_, .partial = -1};
    int patch = unit;
    if (unit >= whole_patches_) {
      // Neighbouring units share a range of K, and so their operands in L2.
      const int part = split_patches_.divmod(patch, unit - whole_patches_);
      const int tile = (unit - whole_patches_) * cluster_size() + seat.rank;
      work.partial = part ? tile - part_stride() : -1;
      work.gathered = part ? -1 : tile;
      work.first_step = part ? tiling_.first_steps + (part - 1) * split_steps_ : 0;
      work.steps = part ? min(split_steps_, steps_ - work.first_step) : tiling_.first_steps;
      patch += whole_patches_;
    }
    int in_matrix, in_band, row;
    work.batch = per_matrix_.divmod(in_matrix, patch);
    const int band = per_band_.divmod(in_band, in_matrix);
    int column = (band == last_band_ ? last_band_rows_ : band_rows_).divmod(row, in_band);
    // Odd bands run backward, to start on the columns that L2 still holds.
    if (band % 2) column = columns_ - 1 - column;
    row += band * band_rows_.divisor;
    row = (row * tiling_.cluster_m + seat.row) * tiling_.tile_m;
    column = (column * tiling_.cluster_n + seat.column) * column_step_;
    work.row = min(row, last_row_);
    work.column = min(column, last_column_);
    work.skipped_rows = row - work.row;
    work.skipped_columns = column < column_limit_ ? column - work.column : tiling_.tile_n;
    return work;
  }

  // Moves on to the cluster's next unit. Past its last one, the work has no steps.
  __device__ __forceinline__ Work next(int& unit, const Seat& seat) const {
    const int in_last_wave = unit - whole_patches_;
    if (in_last_wave >= 0 && in_last_wave < tiling_.split_patches) return {};
    unit += tiling_.clusters - (in_last_wave >= 0 ? tiling_.split_patches : 0);
    return unit < units_ ? work(unit, seat) : Work{};
  }

 private:
  // Loads past an edge are slow, so a tile that would cross one moves back, to a 16-byte boundary.
  static int last_start(int size, int tile) { return 8 * ceil_div(std::max(size - tile, 0), 8); }

  Tiling tiling_;
  cutlass::FastDivmod cluster_size_, cluster_rows_;
  cutlass::FastDivmod per_matrix_, per_band_, band_rows_, last_band_rows_, split_patches_;
  int last_row_, last_column_, column_step_, column_limit_;
  int columns_, last_band_, whole_patches_, units_, steps_, split_steps_;
};

}  // namespace hpc
