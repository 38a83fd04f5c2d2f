// Deals a thin product to the blocks of a grid: a tile and a range of K to each.
#pragma once

#include <cutlass/fast_math.h>

#include "core/rows.h"
#include "gemm/thin/params.h"

namespace hpc::thin {

struct Piece {
  int batch, row, token;  // Of the tile's first element.
  int rows, tokens;       // Within the matrix.
  int part, rank;
  int first_step, steps;  // Along K.
};

class Grid {
 public:
  Grid(const ProductSize& size, const Cut& cut, int step_depth)
      : cut_(cut),
        rows_(cut.swapped ? size.m : size.n),
        tokens_(cut.swapped ? size.n : size.m),
        ranks_(cut.cluster),
        token_tiles_(ceil_div(tokens_, cut.tile_tokens)),
        row_tiles_(ceil_div(rows_, cut.tile_rows)),
        parts_(cut.parts) {
    const int splits = cut.cluster * cut.parts, steps = ceil_div<int64_t>(size.k, step_depth);
    require(splits <= steps, "a step for every block");
    least_steps_ = steps / splits;
    longer_splits_ = steps % splits;
    blocks_ = int64_t{size.batch} * row_tiles_.divisor * token_tiles_.divisor * splits;
  }

  __host__ __device__ const Cut& cut() const { return cut_; }
  __host__ __device__ int rows() const { return rows_; }
  __host__ __device__ int tokens() const { return tokens_; }
  int64_t blocks() const { return blocks_; }

  // Neighbouring clusters share their rows or their range of K, and so their operands in L2.
  __device__ __forceinline__ Piece piece(int block) const {
    Piece piece;
    block = ranks_.divmod(piece.rank, block);
    block = token_tiles_.divmod(piece.token, block);
    block = row_tiles_.divmod(piece.row, block);
    piece.batch = parts_.divmod(piece.part, block);
    piece.row *= cut_.tile_rows;
    piece.token *= cut_.tile_tokens;
    piece.rows = min(cut_.tile_rows, rows_ - piece.row);
    piece.tokens = min(cut_.tile_tokens, tokens_ - piece.token);
    const int split = piece.part * cut_.cluster + piece.rank;
    piece.first_step = split * least_steps_ + min(split, longer_splits_);
    piece.steps = least_steps_ + (split < longer_splits_);
    return piece;
  }

 private:
  Cut cut_;
  int rows_, tokens_;
  cutlass::FastDivmod ranks_, token_tiles_, row_tiles_, parts_;
  int least_steps_, longer_splits_;
  int64_t blocks_;
};

}  // namespace hpc::thin
