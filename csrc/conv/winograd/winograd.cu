#include <cutlass/fast_math.h>

#include "conv/winograd/winograd.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/activation.cuh"

namespace hpc::conv {
namespace {

constexpr int kThreads = 256, kTaps = 3, kOutputs = 2, kPoints = kTaps + kOutputs - 1;

struct Place {
  int image, row, column;  // Of the tile's first output.
  int group, channel;      // In the group.
  int64_t offset;          // In each point's matrices.
};

// Gives each thread one channel of one tile, on the input's side or on the output's.
struct TileGrid {
  cutlass::FastDivmod channels, groups, columns, rows;
  int tiles, elements;

  TileGrid(const Geometry& g, int all_channels)
      : channels(all_channels / g.groups),
        groups(g.groups),
        columns(ceil_div(g.out_width, kOutputs)),
        rows(ceil_div(g.out_height, kOutputs)),
        tiles(g.batch * rows.divisor * columns.divisor),
        elements(tiles * all_channels) {}

  __device__ __forceinline__ Place place(int index) const {
    Place place;
    const int tile = groups.divmod(place.group, channels.divmod(place.channel, index));
    place.image = rows.divmod(place.row, columns.divmod(place.column, tile));
    place.row *= kOutputs;
    place.column *= kOutputs;
    place.offset = (place.group * tiles + tile) * channels.divisor + place.channel;
    return place;
  }
};

// The three transforms along one axis.
__device__ __forceinline__ void transform(const float (&pixels)[kPoints], float (&out)[kPoints]) {
  const auto [a, b, c, d] = pixels;
  out[0] = a - c, out[1] = b + c, out[2] = c - b, out[3] = b - d;
}

__device__ __forceinline__ void transform(const float (&taps)[kTaps], float (&out)[kPoints]) {
  const auto [a, b, c] = taps;
  out[0] = a, out[1] = 0.5f * (a + c + b), out[2] = 0.5f * (a + c - b), out[3] = c;
}

__device__ __forceinline__ void transform(const float (&sums)[kPoints], float (&out)[kOutputs]) {
  const auto [a, b, c, d] = sums;
  out[0] = a + (b + c), out[1] = (b - c) - d;
}

// Along both axes, from load(row, column) to store(row, column, value).
template <int kFrom, int kTo, class Load, class Store>
__device__ __forceinline__ void transform_square(Load load, Store store) {
  float halfway[kFrom][kTo], line[kFrom], out[kTo];
#pragma unroll
  for (int row = 0; row < kFrom; ++row) {
#pragma unroll
    for (int column = 0; column < kFrom; ++column) line[column] = load(row, column);
    transform(line, halfway[row]);
  }
#pragma unroll
  for (int column = 0; column < kTo; ++column) {
#pragma unroll
    for (int row = 0; row < kFrom; ++row) line[row] = halfway[row][column];
    transform(line, out);
#pragma unroll
    for (int row = 0; row < kTo; ++row) store(row, column, out[row]);
  }
}

// Rows and columns count from the padding's first.
template <class T>
__device__ __forceinline__ float pixel_at(const WinogradOperands& operands, int image, int row,
                                          int column, int channel) {
  const Geometry& g = operands.geometry;
  const unsigned h = row - g.pad_h, w = column - g.pad_w;
  const int64_t offset = int64_t{int((image * g.height + h) * g.width + w)} * g.channels + channel;
  const T* x = static_cast<const T*>(operands.x);
  return static_cast<float>(h < g.height && w < g.width ? x[offset] : T{});
}

template <class T>
__device__ __forceinline__ float tap_at(const WinogradOperands& operands, int group, int filter,
                                        int channel, int row, int column) {
  const FilterStrides& by = operands.strides;
  return static_cast<const T*>(
      operands.weight)[by.offset + group * by.group + filter * by.filter + channel * by.channel +
                       row * by.row + column * by.column];
}

// The first blocks take the filters, and the others the input.
template <class T>
__global__ void __launch_bounds__(kThreads)
    spread_kernel(const __grid_constant__ WinogradSpreadParams params,
                  const __grid_constant__ TileGrid grid, int filter_blocks) {
  const WinogradOperands& operands = params.operands;
  const Geometry& g = operands.geometry;
  await_prior_kernels();
  if (blockIdx.x < filter_blocks) {
    const int index = blockIdx.x * kThreads + threadIdx.x;
    const int64_t elements = g.filters * grid.channels.divisor;
    if (index >= elements) return;
    int channel;
    const int filter = grid.channels.divmod(channel, index), group_filters = g.filters / g.groups;
    return transform_square<kTaps, kPoints>(
        [&](int row, int column) {
          return tap_at<T>(operands, filter / group_filters, filter % group_filters, channel, row,
                           column);
        },
        [&](int row, int column, float value) {
          params.filters[(row * kPoints + column) * elements + index] = value;
        });
  }
  const int index = (blockIdx.x - filter_blocks) * kThreads + threadIdx.x;
  if (index >= grid.elements) return;
  const Place place = grid.place(index);
  transform_square<kPoints, kPoints>(
      [&](int row, int column) {
        return pixel_at<T>(operands, place.image, place.row + row, place.column + column,
                           place.group * grid.channels.divisor + place.channel);
      },
      [&](int row, int column, float value) {
        params.tiles[int64_t{grid.elements} * (row * kPoints + column) + place.offset] = value;
      });
}

// The transforms turn an infinity into NaN, and may overflow, so such a sum is redone by the
// definition. NaN is final, and mostly comes in whole images, which should not be slow as well.
template <class T>
__device__ __noinline__ float direct_sum(const WinogradOperands& operands, Place place) {
  const int channels = operands.geometry.channels / operands.geometry.groups;
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < channels * kTaps * kTaps && !isnan(sum); ++i) {
    const int channel = i / (kTaps * kTaps), row = i / kTaps % kTaps, column = i % kTaps;
    sum += double{pixel_at<T>(operands, place.image, place.row + row, place.column + column,
                              place.group * channels + channel)} *
           tap_at<T>(operands, place.group, place.channel, channel, row, column);
  }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    fold_kernel(const __grid_constant__ WinogradFoldParams params,
                const __grid_constant__ TileGrid grid) {
  const Geometry& g = params.operands.geometry;
  const Fusion& fusion = params.fusion;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  await_prior_kernels();
  if (index >= grid.elements) return;
  const Place place = grid.place(index);
  const int filter = place.group * grid.channels.divisor + place.channel;
  const float bias = fusion.bias ? static_cast<const T*>(fusion.bias)[filter] : T{};
  transform_square<kPoints, kOutputs>(
      [&](int row, int column) {
        return __ldcs(params.products + int64_t{grid.elements} * (row * kPoints + column) +
                      place.offset);
      },
      [&](int row, int column, float sum) {
        Place own = place;
        own.row += row;
        own.column += column;
        if (own.row >= g.out_height || own.column >= g.out_width) return;
        const int pixel = (own.image * g.out_height + own.row) * g.out_width + own.column;
        const int64_t offset = int64_t{pixel} * g.filters + filter;
        if (!isfinite(sum)) sum = direct_sum<T>(params.operands, own);
        sum += bias;
        if (fusion.residual)
          sum += static_cast<float>(static_cast<const T*>(fusion.residual)[offset]);
        const T total = sum;
        if (fusion.kept) static_cast<T*>(fusion.kept)[offset] = total;
        with_activation(fusion.activation, [&]<Activation kKind>() {
          static_cast<T*>(params.y)[offset] = activate<kKind, T>(total);
        });
      });
}

}  // namespace

void winograd_spread(const Context& context, const WinogradSpreadParams& params) {
  const Geometry& g = params.operands.geometry;
  const TileGrid grid(g, g.channels);
  const int filter_blocks = ceil_div(g.filters * grid.channels.divisor, kThreads);
  dispatch_float(params.operands.dtype, [&]<class T>() {
    launch<spread_kernel<T>>(context, {filter_blocks + ceil_div(grid.elements, kThreads), kThreads},
                             params, grid, filter_blocks);
  });
}

void winograd_fold(const Context& context, const WinogradFoldParams& params) {
  const Geometry& g = params.operands.geometry;
  const TileGrid grid(g, g.filters);
  dispatch_float(params.operands.dtype, [&]<class T>() {
    launch<fold_kernel<T>>(context, {ceil_div(grid.elements, kThreads), kThreads}, params, grid);
  });
}

}  // namespace hpc::conv
