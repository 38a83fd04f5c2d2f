// Filters of any size and dilation at stride 1, in 16 bits. The weight's gradient is the same
// product, with a tile of the incoming gradient for its filter.
#include "conv/depthwise/banded/planes.cuh"
#include "conv/depthwise/banded/product.cuh"
#include "conv/depthwise/definition.cuh"
#include "conv/depthwise/packs.cuh"
#include "conv/depthwise/warp.cuh"
#include "core/launch.cuh"
#include "core/rows.h"

namespace hpc::conv::depthwise {
namespace {

constexpr int kMostThreads = 512;

// A block keeps its channels, and takes every `parts`th tile of all images.
struct Block {
  const Task& task;
  const Bands& tiling;
  int warp, lane, part, first, channels, shift, across, tiles;
  Planes planes, tables, residuals;
  int image, top, left;

  __device__ Block(const Task& task, const Bands& tiling, char* shared)
      : task(task), tiling(tiling), warp(threadIdx.x / kWarpSize), lane(threadIdx.x % kWarpSize) {
    const unsigned groups = gridDim.x / tiling.parts;
    part = blockIdx.x / groups;
    first = (blockIdx.x - part * groups) * tiling.warps;
    channels = min(tiling.warps, task.pass.filters - first);
    // A plane starts at a multiple of 8 columns, this far before the first that is needed.
    shift = -task.pass.columns.padding & 7;
    across = ceil_div<unsigned>(task.pass.columns.target, tiling.tile_columns);
    tiles = across * ceil_div<unsigned>(task.pass.rows.target, tiling.tile_rows);
    planes = {shared, tiling.plane_bytes, tiling.plane_pitch};
    tables = {planes.at(tiling.warps) + kTableMargin * 2, tiling.table_bytes, tiling.steps * 32};
    residuals = {tables.at(tiling.warps), tiling.residual_bytes, tiling.tile_columns * 2};

    // All that is ever multiplied must be finite.
    for (int i = threadIdx.x * 16; i < tiling.shared_bytes; i += blockDim.x * 16) {
      *reinterpret_cast<uint4*>(shared + i) = {};
    }
    __syncthreads();
  }

  __device__ int jobs() const { return task.pass.images * tiles; }
  __device__ bool works() const { return warp < channels; }

  static __device__ int span(const Window& window) {
    return (window.taps - 1) * window.dilation + 1;
  }

  __device__ Patch target(const Image& tensor) const {
    const int height = task.pass.rows.target, width = task.pass.columns.target;
    return {tensor.plane<uint16_t>(image, first),
            tensor.strides,
            channels,
            height,
            width,
            top,
            left,
            tiling.tile_rows,
            tiling.tile_columns};
  }

  __device__ __forceinline__ void load(unsigned job, const Planes& partner_planes) {
    const Window &rows = task.pass.rows, &columns = task.pass.columns;
    image = job / tiles;
    const unsigned tile = job - image * tiles, down = tile / across;
    top = down * tiling.tile_rows, left = (tile - down * across) * tiling.tile_columns;
    const Patch source{task.source.plane<uint16_t>(image, first),
                       task.source.strides,
                       channels,
                       rows.source,
                       columns.source,
                       top - rows.padding,
                       left - columns.padding - shift,
                       tiling.tile_rows + span(rows) - 1,
                       (tiling.tile_columns + span(columns) + shift + 6) & ~7};
#pragma unroll 1
    for (int is_partner = task.partner.data != nullptr; is_partner >= 0; --is_partner) {
      load_patch(is_partner ? target(task.partner) : source,
                 is_partner ? Planes{partner_planes} : Planes{planes},
                 is_partner ? tiling.target_run : tiling.source_run);
    }
    sm80::close_copy_group();
    sm80::await_copy_groups<0>();
    meet();
  }

  // Warps that move only their own planes need not wait for each other.
  __device__ void meet() const {
    tiling.source_run&& tiling.target_run ? __syncwarp() : __syncthreads();
  }

  __device__ BandedProduct product(int rows, int dilation, int sum_rows) const {
    return {sm80::shared_address(planes.at(warp)),
            planes.pitch,
            reinterpret_cast<const uint16_t*>(tables.at(warp)),
            rows,
            dilation,
            shift,
            tiling.steps,
            sum_rows > 16};
  }

  // Calls `visit(row, column)` for each kRun columns of the warp's tile.
  template <int kRun, class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    GridWalk walk(lane, kWarpSize, tiling.tile_columns / kRun);
#pragma unroll 1
    for (; walk.row < tiling.tile_rows; walk.advance()) visit(walk.row, walk.column * kRun);
  }
};

template <class T>
__device__ __forceinline__ void load_table(const Block& block) {
  constexpr int kLoadsInFlight = 8;
  const Task& task = block.task;
  const Window& columns = task.pass.columns;
  const T* weights =
      static_cast<const T*>(task.filter.weight) + (block.first + block.warp) * task.taps();
  GridWalk walk(block.lane, kWarpSize, columns.taps);
#pragma unroll 1
  for (int first = block.lane; first < task.taps(); first += kLoadsInFlight * kWarpSize) {
    T values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      values[i] = weights[task.stored(min(first + i * kWarpSize, task.taps() - 1))];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, walk.advance()) {
      if (walk.row >= task.pass.rows.taps) break;
      *reinterpret_cast<T*>(block.tables.at(block.warp, walk.row, walk.column * columns.dilation)) =
          values[i];
    }
  }
}

// Replaces the warp's plane by its tile of sums.
template <class T>
__device__ __forceinline__ void filter_plane(const Block& block, float bias) {
  const Task& task = block.task;
  const Bands& tiling = block.tiling;
  float sums[2][8][4] = {};
  block.product(task.pass.rows.taps, task.pass.rows.dilation, tiling.tile_rows)
      .add_to<T>(sums, ceil_div(tiling.tile_columns, 16), tiling.group_steps);
  __syncwarp();
  char* const plane = block.planes.at(block.warp);
  float any = 0;
  each_pair(sums, [&](int row, int column, float first, float second) {
    if (row >= tiling.tile_rows || column >= tiling.tile_columns) return;
    any += first + second;
    *reinterpret_cast<uint32_t*>(plane + row * block.planes.pitch + column * 2) =
        pack_pair<T>(first + bias, second + bias);
  });
  __syncwarp();
  if (!__any_sync(kFullWarp, isnan(any))) return;

  // An inf or NaN has met the band's zeros, and may have spread.
  const int channel = block.first + block.warp;
  const Patch out = block.target(task.out);
  block.each<1>([&](int row, int column) {
    T& value = *reinterpret_cast<T*>(block.planes.at(block.warp, row, column));
    if (!out.has(row, column) || !__hisnan(value)) return;
    value = bias + filtered_at(task, task.source.plane<T>(block.image, channel), channel,
                               block.top + row, block.left + column);
  });
  __syncwarp();
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    banded_filter_kernel(const __grid_constant__ Task task, const __grid_constant__ Bands tiling) {
  extern __shared__ Pack<float> shared[];
  Block block(task, tiling, reinterpret_cast<char*>(shared));
  await_prior_kernels();
  float bias = 0;
  if (block.works()) {
    if (task.filter.bias) bias = static_cast<const T*>(task.filter.bias)[block.first + block.warp];
    load_table<T>(block);
  }
  const auto own = [&](const Planes& planes, int row, int column) -> Pack<T>& {
    return *reinterpret_cast<Pack<T>*>(planes.at(block.warp, row, column));
  };

#pragma unroll 1
  for (unsigned job = block.part; job < block.jobs(); job += tiling.parts) {
    block.load(job, block.residuals);
    if (block.works()) filter_plane<T>(block, bias);
    if (task.partner.data) {
      block.each<8>([&](int row, int column) {
        Pack<T>& sums = own(block.planes, row, column);
        sums = sums + Pack<T>{own(block.residuals, row, column)};
      });
    }
#pragma unroll 1
    for (int is_kept = task.filter.kept != nullptr; is_kept >= 0; --is_kept) {
      if (!is_kept && task.filter.activation != Activation::kNone) {
        block.each<8>([&](int row, int column) {
          Pack<T>& sums = own(block.planes, row, column);
          sums = activated(task.filter.activation, sums);
        });
      }
      block.meet();
      const Image out{is_kept ? task.filter.kept : task.out.data, task.out.strides};
      store_patch(block.target(out), block.planes, tiling.target_run);
      block.meet();
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    banded_correlate_kernel(const __grid_constant__ Task task,
                            const __grid_constant__ Bands tiling) {
  extern __shared__ Pack<float> shared[];
  Block block(task, tiling, reinterpret_cast<char*>(shared));
  const Window &rows = task.pass.rows, &columns = task.pass.columns;
  await_prior_kernels();

  float sums[2][4][4] = {}, bias = 0;
#pragma unroll 1
  for (unsigned job = block.part; job < block.jobs(); job += tiling.parts) {
    block.load(job, block.tables);
    if (block.works()) {
      block.product(min(tiling.tile_rows, rows.target - block.top), 1, Block::span(rows))
          .add_to<T>(sums, ceil_div(Block::span(columns), 16), tiling.group_steps);
      if (task.gradients.bias) {
        block.each<8>([&](int row, int column) {
          const auto pack =
              Pack<T>::load(reinterpret_cast<T*>(block.tables.at(block.warp, row, column)));
#pragma unroll
          for (int i = 0; i < 8; ++i) bias += pack[i];
        });
      }
    }
    block.meet();
  }
  __syncthreads();
  if (!block.works()) return;

  // The plane has room for all lags, of which dilation picks some.
  constexpr int kLags = 32;
  float* const lags = reinterpret_cast<float*>(block.planes.at(block.warp));
  each_pair(sums, [&](int row, int column, float first, float second) {
    if (row < Block::span(rows))
      *reinterpret_cast<float2*>(lags + row * kLags + column) = {first, second};
  });
  bias = warp_sum(bias);
  __syncwarp();
  float* const partials = task.partials(block.part, block.first + block.warp);
  for (GridWalk tap(block.lane, kWarpSize, columns.taps); tap.row < rows.taps; tap.advance()) {
    partials[tap.row * columns.taps + tap.column] =
        lags[tap.row * rows.dilation * kLags + tap.column * columns.dilation];
  }
  if (block.lane == 0) partials[task.taps()] = bias;
}

}  // namespace

void multiply_bands(const Context& context, const Tiled<Bands>& params) {
  const Task& task = params.task;
  const Bands& tiling = params.tiling;
  const LaunchShape shape{int64_t{ceil_div(task.pass.filters, tiling.warps)} * tiling.parts,
                          tiling.warps * kWarpSize, tiling.shared_bytes};
  dispatch_half(task.pass.dtype, [&]<class T>() {
    if (task.work() == kFilter)
      return launch<banded_filter_kernel<T>>(context, shape, task, tiling);
    launch<banded_correlate_kernel<T>>(context, shape, task, tiling);
  });
  finish_gradients(context, task);
}

}  // namespace hpc::conv::depthwise
