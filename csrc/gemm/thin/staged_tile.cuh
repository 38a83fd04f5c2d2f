// A block's sums in shared memory, laid out as the output is, and their way from there: summed over
// the cluster, and then through the epilogue or to the partial sums.
#pragma once

#include <bit>

#include "gemm/thin/grid.cuh"
#include "gemm/thin/output.cuh"
#include "gemm/thin/part_sum.h"
#include "tile/sm90/cluster_sum.cuh"

namespace hpc::thin {

// hpc_ops/gemm/routes/few_rows/cuts.py knows the size.
struct TileLayout {
  int line;  // Padded, so that a tensor core's fragment spreads over the banks.
  int row_step, token_step, floats, inbox_floats;
  int line_shift;  // A line is finished by 2^line_shift threads, a quad each.

  explicit TileLayout(const Cut& cut)
      : line(8 * ceil_div(columns(cut), 8) + kQuad),
        row_step(cut.swapped ? line : 1),
        token_step(cut.swapped ? 1 : line),
        floats(line * lines(cut)),
        inbox_floats(line * (cut.cluster - 1) * ceil_div(lines(cut), cut.cluster)),
        line_shift(std::bit_width<unsigned>((columns(cut) - 1) / kQuad)) {}

  static int lines(const Cut& cut) { return cut.swapped ? cut.tile_rows : cut.tile_tokens; }
  static int columns(const Cut& cut) { return cut.swapped ? cut.tile_tokens : cut.tile_rows; }

  __device__ __forceinline__ int at(int row, int token) const {
    return row * row_step + token * token_step;
  }
};

// All that a kernel needs besides its factors. Must be part of a __grid_constant__ parameter.
struct Destination {
  Grid grid;
  TileLayout layout;
  Output output;
  float* partials;

  Destination(const Output& output, const Cut& cut, int step_depth, float* partials)
      : grid(output.size, cut, step_depth), layout(cut), output(output), partials(partials) {
    const int side = TileLayout::columns(cut);
    require(side % kQuad == 0 || side >= output.size.n, "tiles that start on whole quads");
  }
};

// For all threads of the block, whose count must be a multiple of a line's. T is the factors' type.
template <class T>
class StagedTile {
 public:
  __device__ __forceinline__ StagedTile(const Destination& destination, const Piece& piece,
                                        const ClusterSumMemory& memory)
      : destination_(destination),
        cluster_(memory, cut().cluster, piece.rank, cut().swapped ? piece.rows : piece.tokens,
                 destination.layout.line / kQuad),
        batch_(piece.batch) {
    const int shift = destination.layout.line_shift, line = threadIdx.x >> shift;
    const int column = (threadIdx.x - (line << shift)) * kQuad;
    const bool inside = column < (cut().swapped ? piece.tokens : piece.rows);
    line_step_ = blockDim.x >> shift;
    lines_left_ = inside ? cluster_.own_lines() - line : 0;
    first_quad_ = (line * destination.layout.line + column) / kQuad;
    row_ = (cut().swapped ? piece.row : piece.token) + cluster_.first_line() + line;
    column_ = (cut().swapped ? piece.token : piece.row) + column;
    // Among the partial sums, the parts follow each other like batches.
    batch_ += piece.part * destination.output.size.batch;
    settle(lines_left_, first_quad_, row_, column_, batch_);
  }

  // Once the inbox is free.
  __device__ __forceinline__ void open() const { cluster_.open(); }

  // Requests for one address queue up, so a bias that all tiles share is left alone.
  __device__ __forceinline__ void prefetch_addends() const {
    const Output& output = destination_.output;
    const bool has_own_bias = output.bias.data && !cut().swapped && row_ == 0;
    if ((!has_own_bias && !output.residual.data) || cut().parts > 1 || lines_left_ <= 0) return;
    with_output_type<T>(output, [&]<class Out>() {
      if (has_own_bias) prefetch_to_l2(output.bias.at<Out>(0, 0, column_));
#pragma unroll 1
      for (int line = 0; line < lines_left_ && output.residual.data; line += line_step_) {
        prefetch_to_l2(output.residual.at<Out>(batch_, row_ + line, column_));
      }
    });
  }

  // A large tile is faster with several lines on their way at once.
  template <int kAtOnce>
  __device__ __forceinline__ void finish() const {
    const Output& output = destination_.output;
    if (cut().parts > 1) {
      const int row_quads = ceil_div(output.size.n, kQuad);
      auto* partials = reinterpret_cast<Sums*>(destination_.partials + column_) +
                       (batch_ * output.size.m + row_) * row_quads;
      for_each_sum<kAtOnce>([&](int line, const Sums& sums) { partials[line * row_quads] = sums; });
    } else {
      with_output_type<T>(output, [&]<class Out>() { store<Out, kAtOnce>(); });
    }
  }

 private:
  using Sums = Pack<float, kQuad>;

  __device__ __forceinline__ const Cut& cut() const { return destination_.grid.cut(); }

  template <class Out, int kAtOnce>
  __device__ __forceinline__ void store() const {
    const Output& output = destination_.output;
    OutputRun<Out, kQuad> run(output, batch_, row_, column_);
    if (lines_left_ > 0) run.load_addends();
    if (std::is_same_v<Out, T> && !output.residual.data && output.activation == Activation::kNone) {
      return for_each_sum<kAtOnce>(
          [&](int line, const Sums& sums) { run.below(line).finish_plain(sums); });
    }
    for_each_sum<1>([&](int line, const Sums& sums) {
      auto next = run.below(line_step_);
      if (line + line_step_ < lines_left_) next.load_residual();
      run.finish(sums);
      run = next;
    });
  }

  // Calls use(lines below the thread's first, sums).
  template <int kAtOnce, class Use>
  __device__ __forceinline__ void for_each_sum(Use use) const {
    cluster_.exchange();
#pragma unroll 1
    for (int first = 0; first < lines_left_; first += kAtOnce * line_step_) {
      int quads[kAtOnce];
      float4 sums[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int line = min(first + i * line_step_, lines_left_ - 1);
        quads[i] = first_quad_ + line * (destination_.layout.line / kQuad);
      }
      cluster_.sum(quads, sums);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int line = first + i * line_step_;
        if (i == 0 || line < lines_left_) use(line, bits_as<Sums>(sums[i]));
      }
    }
  }

  const Destination& destination_;
  const ClusterSum cluster_;
  int batch_, row_, column_, first_quad_, lines_left_, line_step_;
};

}  // namespace hpc::thin
