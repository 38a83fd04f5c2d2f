// Convolutions with one channel in each group. The structs are filled from
// hpc_ops/conv/routes/depthwise/.
//
// All passes are told in the same terms: a filter moves over a `source`, and each of its positions
// is a place of the `target`. A kernel writes the filtered source to `out`, or correlates the
// source with a `partner` for the weight's gradient, or does both. `out` and `partner` have the
// target's size.
//
//   pass             source   out       partner
//   forward          x        y         the residual
//   input gradient   y_grad   x_grad
//   weight gradient  x                  y_grad
//   both gradients   y_grad   x_grad    x
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/context.h"
#include "core/dtype.h"

namespace hpc::conv::depthwise {

// Along rows or columns, tap t of place p reads the source at p * stride + t * dilation - padding.
// In a transposed pass it reads (p + t * dilation - padding) / stride, where that is whole, and the
// taps are in reverse order.
struct Window {
  int source, target, taps, stride, padding, dilation;
};

struct Pass {
  DType dtype;
  bool transposed;
  int images, filters;
  int multiplier;  // The filters for each of x's channels. Only the general kernels take several.
  Window rows, columns;
};

struct Strides {
  int64_t image, channel, row, column;
};

struct Image {
  void* data;
  Strides strides;

  template <class T>
  __device__ T* plane(int image, int channel) const {
    return static_cast<T*>(data) + image * strides.image + channel * strides.channel;
  }
};

// out = activation(kept = sum + bias + residual). `kept` is laid out as `out`.
struct Filter {
  const void* weight;  // Dense.
  const void* bias;
  void* kept;
  Activation activation;
};

struct Gradients {
  float* partials;  // [parts, filters, taps + 1], with the bias's last. Null if none are wanted.
  int parts;
  void* weight;  // Dense.
  void* bias;
};

enum Work { kFilter, kCorrelate, kBoth };

struct Task {
  Pass pass;
  Image source, out, partner;
  Filter filter;
  Gradients gradients;

  Work work() const { return !gradients.partials ? kFilter : out.data ? kBoth : kCorrelate; }

  __host__ __device__ int taps() const { return pass.rows.taps * pass.columns.taps; }

  // Where the weight keeps a tap.
  __device__ int stored(int tap) const { return pass.transposed ? taps() - 1 - tap : tap; }

  __device__ float* partials(int part, int filter) const {
    return gradients.partials + (int64_t{part} * pass.filters + filter) * (taps() + 1);
  }
};

template <class Tiling>
struct Tiled {
  Task task;
  Tiling tiling;
};

// A thread slides down a strip of `band_rows` by `cells`. A block has `lanes` threads side by side
// in the channels, and the same channels throughout: `parts` blocks share out their strips.
struct Strips {
  bool channels_last;
  int cells, band_rows;
  int thread_channels, lanes, threads;
  int strips, bands;  // Of an image.
  int tile_bands;     // Channels first: the bands in shared memory at a time.
  int rows_ahead;     // Channels last: how far the requests to L2 run ahead of the loads.
  int parts;
  int source_bytes, target_bytes;  // Channels first: the room for a tile.
  int shared_bytes;
};

// A warp has one channel, and walks along its rows in packs of 16 bytes.
struct Lines {
  int row_packs;
  int part_packs;
  int parts;
};

// A warp multiplies tiles of one channel by banded matrices.
struct Bands {
  int warps, parts;
  int tile_rows, tile_columns;
  int steps, group_steps;  // The band's width in 16 columns, and how many of them are unrolled.
  int plane_pitch, plane_bytes, table_bytes, residual_bytes;
  // The adjacent columns that move at once in each tensor, or 0 for eight adjacent channels.
  int source_run, target_run;
  int shared_bytes;
};

// With channels last, the images stand side by side, `column_period` apart. That line is cut into
// panels of 128 columns, which stand one below another, `row_period` apart. A block rolls down
// `part_rows` of them, with four channels for each warp.
struct Mosaic {
  int warps, parts, part_rows;
  int row_period, column_period, panels;
  int shared_bytes;
};

// With channels first, a warp has one channel, and rolls down 16 strips of 8 columns at a time. A
// tile has `tile_bands` bands of `images` images.
struct Stacks {
  int warps, parts;
  int images, strips, band_rows, bands, tile_bands;
  int source_bytes, target_bytes;  // For each image.
  int shared_bytes;
};

// A thread has a comb of eight places or taps along one axis, so spaced that neighbours read the
// same elements of the source: the next place reads what the next tap does.
struct Combs {
  bool channels_last;  // Whether neighbouring threads take other channels, or else other combs.
  bool along_rows;     // Whether a comb runs down a column, or else along a row.
  int place_step, tap_step, source_step;
  int places;  // In a comb of places, which is longer for a weight's gradient.
  int place_phases, place_combs;
  int tap_phases, tap_combs;
  int filter_stride, tap_stride;  // Of the weight.
};

void slide(const Context& context, const Tiled<Strips>& params);
void filter_lines(const Context& context, const Tiled<Lines>& params);
void multiply_bands(const Context& context, const Tiled<Bands>& params);
void roll_mosaic(const Context& context, const Tiled<Mosaic>& params);
void roll_stacks(const Context& context, const Tiled<Stacks>& params);
void general(const Context& context, const Tiled<Combs>& params);

// Adds up the partials, if the task has any.
void finish_gradients(const Context& context, const Task& task);

}  // namespace hpc::conv::depthwise
