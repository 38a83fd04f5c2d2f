// Quantizes a matrix, its transpose or both, under blocks of any shape. A thread holds a patch of
// 8 x 8, which it transposes in registers.
#include "core/launch.cuh"
#include "quant/convert/coder.cuh"
#include "quant/convert/convert.h"

namespace hpc::quant::convert {
namespace {

constexpr int kPatches = kTile / kOctet, kThreads = kPatches * kPatches;
// A warp holds 4 x 8 patches, so it writes whole sectors in both orientations.
constexpr int kLanesAcross = 8;

enum class Step : int {
  kOnlyPass,  // The scales are given, or each block lies in one tile.
  kMeasure,
  kConvert,
};

// One side of a tile, and a patch's place along it.
struct Axis {
  int size, tile_start, start;
  int lane_step;
};

// The blocks that a tile meets along one side.
struct Met {
  unsigned first, count;

  __device__ __forceinline__ Met(const Axis& axis, unsigned side)
      : first(axis.tile_start / side),
        count((min(axis.tile_start + kTile, axis.size) - 1) / side - first + 1) {}
};

// Calls `visit(line, down, begins, ends)` for each line of a patch: its block's number, and whether
// it is that block's first, or its last in the patch. The axis may end before the line.
template <class Visit>
__device__ __forceinline__ void each_line(const Axis& rows, unsigned block_rows, Visit visit) {
  unsigned down = rows.start / block_rows, within = rows.start - down * block_rows;
#pragma unroll
  for (int line = 0; line < kOctet; ++line) {
    const bool begins = within == 0, is_last = ++within == block_rows;
    visit(line, down, begins, is_last || line == kOctet - 1);
    if (is_last) ++down, within = 0;
  }
}

template <class T>
__device__ __forceinline__ void convert_patch(const Octet<T> (&patch)[kOctet], const Target& target,
                                              const Axis& rows, const Axis& columns, Step step,
                                              bool measures) {
  // The bits of each block's `Range`, which order as whole numbers do.
  __shared__ uint2 ranges[kTile * kPatches];
  const Coded& out = target.coded;
  const Met met_down(rows, out.block_rows), met_across(columns, out.block_columns);
  const unsigned across = columns.start / unsigned(out.block_columns);
  const bool has_columns = columns.start < columns.size;
  const auto local = [&](unsigned down) {
    return (down - met_down.first) * met_across.count + across - met_across.first;
  };

  if (measures && step != Step::kConvert) {
    const unsigned blocks = met_down.count * met_across.count;
    __syncthreads();
    for (unsigned i = threadIdx.x; i < blocks; i += kThreads) ranges[i] = {};
    __syncthreads();
    Range range = Range::identity();
    each_line(rows, out.block_rows, [&](int line, unsigned down, bool, bool ends) {
      range = Range::merge(range, Range::of(patch[line]));
      if (!ends) return;
      if (has_columns && down - met_down.first < met_down.count) {
        uint2& slot = ranges[local(down)];
        if (out.zero_point) atomicMax(&slot.y, __float_as_uint(range.below));
        const float above = out.zero_point ? range.above : Range::larger(range.above, range.below);
        atomicMax(&slot.x, __float_as_uint(above));
      }
      range = Range::identity();
    });
    __syncthreads();
    if (step == Step::kMeasure) {
      for (unsigned i = threadIdx.x; i < blocks; i += kThreads) {
        const int64_t block = int64_t{met_down.first + i / met_across.count} * out.blocks_across +
                              met_across.first + i % met_across.count;
        atomicMax(target.ranges + 2 * block, ranges[i].x);
        if (out.zero_point) atomicMax(target.ranges + 2 * block + 1, ranges[i].y);
      }
      return;
    }
  }

  Coder coder{1, 0};
  float reciprocal = 1;
  const bool leads = columns.start == across * out.block_columns;
  each_line(rows, out.block_rows, [&](int line, unsigned down, bool begins, bool) {
    const int row = rows.start + line;
    const bool has_row = row < rows.size;
    if ((begins || line == 0) && has_row && has_columns) {
      const int64_t block = int64_t{down} * out.blocks_across + across;
      if (measures) {
        const uint2 bits = step == Step::kConvert ? reinterpret_cast<uint2*>(target.ranges)[block]
                                                  : ranges[local(down)];
        coder = Coder::found(out, {__uint_as_float(bits.x), __uint_as_float(bits.y)});
        if (begins && leads) coder.publish(out, block);
      } else {
        coder = Coder::given(out, block);
      }
      reciprocal = __frcp_rn(coder.scale);
    }
    emit(out, coder, reciprocal, patch[line], row, has_row, columns.start, columns.size,
         columns.lane_step);
  });
}

template <class T>
__device__ __forceinline__ void transpose(Octet<T> (&patch)[kOctet]) {
  Octet<T> turned[kOctet];
#pragma unroll
  for (int line = 0; line < kOctet; ++line) {
    turned[line] = Octet<T>::from([&](int i) { return patch[i][line]; });
  }
#pragma unroll
  for (int line = 0; line < kOctet; ++line) patch[line] = turned[line];
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 2)
    quantize_tiles_kernel(const __grid_constant__ TilesParams params, Step step) {
  // The second pass starts where the first ended, with what is still in the cache.
  const unsigned tile = step == Step::kConvert ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const unsigned tiles_across = ceil_div(params.columns, kTile);
  const int top = tile / tiles_across * kTile, left = tile % tiles_across * kTile;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int down = warp / 2 * (kWarpSize / kLanesAcross) + lane / kLanesAcross;
  const int across = warp % 2 * kLanesAcross + lane % kLanesAcross;
  Axis rows{params.rows, top, top + down * kOctet, kLanesAcross};
  Axis columns{params.columns, left, left + across * kOctet, 1};

  await_prior_kernels();
  Octet<T> patch[kOctet];
  load_octets(
      patch, params.x.stride, columns.size,
      [&](int line) { return params.x.row<T>(rows.start + line) + columns.start; },
      [&](int line) { return rows.start + line < rows.size ? columns.size - columns.start : 0; });
#pragma unroll 1
  for (bool turned = false;; turned = true) {
    const Target& target = turned ? params.turned : params.straight;
    if (target.coded.data) convert_patch(patch, target, rows, columns, step, params.measures);
    if (turned || !params.turned.coded.data) return;
    transpose(patch);
    const Axis former = rows;
    rows = columns, columns = former;
  }
}

void clear_ranges(const Context& context, const Target& target, int rows) {
  if (!target.ranges) return;
  const size_t blocks =
      size_t(ceil_div<int64_t>(rows, target.coded.block_rows)) * target.coded.blocks_across;
  check_cuda(cudaMemsetAsync(target.ranges, 0, blocks * sizeof(Range), context.stream),
             "clearing the blocks' ranges");
}

}  // namespace

void quantize_tiles(const Context& context, const TilesParams& params) {
  const int64_t tiles = int64_t{ceil_div(params.rows, kTile)} * ceil_div(params.columns, kTile);
  dispatch_float(params.dtype, [&]<class T>() {
    const auto run = [&](Step step) {
      launch<quantize_tiles_kernel<T>>(context, {tiles, kThreads}, params, step);
    };
    if (!params.straight.ranges && !params.turned.ranges) return run(Step::kOnlyPass);
    clear_ranges(context, params.straight, params.rows);
    clear_ranges(context, params.turned, params.columns);
    run(Step::kMeasure);
    run(Step::kConvert);
  });
}

}  // namespace hpc::quant::convert
