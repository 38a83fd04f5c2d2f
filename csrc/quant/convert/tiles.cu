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
// The blocks of a 16-bit input on a multiprocessor. Older cards need more registers for FP8.
#if __CUDA_ARCH__ >= 890
constexpr int kHalfBlocks = 3;
#else
constexpr int kHalfBlocks = 2;
#endif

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

// A block's range while it is measured, whose bits order as whole numbers do; and then its coder.
union Slot {
  uint2 range;
  Coder coder;
};

// For a symmetric block in each line. Four lanes that share the lines first trade them, and keep
// two each: one lane after another at the same slot would take longer than the tile's loads.
template <class T>
__device__ __forceinline__ void measure_lines(const Octet<T> (&patch)[kOctet], Slot* slots,
                                              int lane_step) {
  float reach[kOctet];
#pragma unroll
  for (int line = 0; line < kOctet; ++line) reach[line] = Range::of(patch[line]).reach();
  const auto halve = [&]<int kKept>(int distance) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const float low = reach[i], high = reach[i + kKept];
      const float traded = __shfl_xor_sync(kFullWarp, is_upper ? low : high, distance);
      reach[i] = Range::larger(is_upper ? high : low, traded);
    }
    slots += is_upper * kKept;
  };
  halve.template operator()<4>(lane_step);
  halve.template operator()<2>(2 * lane_step);
  atomicMax(&slots[0].range.x, __float_as_uint(reach[0]));
  atomicMax(&slots[1].range.x, __float_as_uint(reach[1]));
}

template <class T>
__device__ __forceinline__ void convert_patch(const Octet<T> (&patch)[kOctet], const Target& target,
                                              const Axis& rows, const Axis& columns, Step step,
                                              bool measures) {
  // For the blocks that the tile meets, and for those that its lines past the end would.
  __shared__ Slot slots[kTile * kPatches];
  const Coded& out = target.coded;
  const Met down(rows, out.block_rows), across(columns, out.block_columns);
  const unsigned pitch_bits = 32 - __clz(across.count - 1), pitch = 1 << pitch_bits;
  const auto each_block = [&](auto visit) {
    const unsigned column = threadIdx.x & (pitch - 1);
    if (column >= across.count) return;
    for (unsigned i = threadIdx.x; i < down.count * pitch; i += kThreads) {
      visit(slots[i], down.first + (i >> pitch_bits), across.first + column);
    }
  };
  const auto number = [&](int64_t row, unsigned column) {
    return row * out.blocks_across + column;
  };
  const unsigned block_row = rows.start / unsigned(out.block_rows);
  const int lines_left = out.block_rows - (rows.start - block_row * out.block_rows);
  Slot* const first =
      slots + (block_row - down.first) * pitch +
      min(columns.start / unsigned(out.block_columns) - across.first, across.count - 1);
  // Bit `line` is set if a new block starts after that line.
  unsigned ends = out.block_rows == 1 ? 0xff : 0;
  if (!ends) {
#pragma unroll 1
    for (unsigned line = lines_left - 1; line < kOctet; line += out.block_rows) ends |= 1 << line;
  }

  __syncthreads();
  if (measures && step != Step::kConvert) {
    each_block([](Slot& slot, unsigned, unsigned) { slot.range = {}; });
    __syncthreads();
    if (out.block_rows == 1 && across.count == 1 && !out.zero_point) {
      measure_lines(patch, first, columns.lane_step);
    } else {
      Slot* slot = first;
      Range range = Range::identity();
#pragma unroll
      for (int line = 0; line < kOctet; ++line) {
        range = Range::merge(range, Range::of(patch[line]));
        if (line < kOctet - 1 && !(ends >> line & 1)) continue;
        if (out.zero_point) atomicMax(&slot->range.y, __float_as_uint(range.below));
        atomicMax(&slot->range.x, __float_as_uint(out.zero_point ? range.above : range.reach()));
        range = Range::identity();
        slot += pitch;
      }
    }
    __syncthreads();
  }
  each_block([&](Slot& slot, unsigned row, unsigned column) {
    const int64_t block = number(row, column);
    if (step == Step::kMeasure) {
      atomicMax(target.ranges + 2 * block, slot.range.x);
      if (out.zero_point) atomicMax(target.ranges + 2 * block + 1, slot.range.y);
    } else if (measures) {
      const uint2 bits =
          step == Step::kConvert ? reinterpret_cast<uint2*>(target.ranges)[block] : slot.range;
      const Coder coder = Coder::found(out, {__uint_as_float(bits.x), __uint_as_float(bits.y)});
      const bool starts_here = row * out.block_rows >= rows.tile_start &&
                               column * out.block_columns >= columns.tile_start;
      if (starts_here) coder.publish(out, block);
      slot.coder = coder;
    } else {
      slot.coder = Coder::given(out, block);
    }
  });
  if (step == Step::kMeasure) return;
  __syncthreads();
  emit(out, patch, kOctet, columns.size, columns.lane_step, measures, [&](int line) {
    const Coder coder = first[__popc(ends & ((1 << line) - 1)) * pitch].coder;
    const int64_t row_start = rows.start * out.stride + line * out.stride;
    return Destination{row_start, columns.start, rows.start + line < rows.size, coder};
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
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? kHalfBlocks : 2)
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
