// Tiles of an image, and their way into shared memory.
#pragma once

#include <cutlass/fast_math.h>

#include "conv/narrow/narrow.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "tile/sm80/instructions.cuh"

namespace hpc::conv::narrow {

using cutlass::FastDivmod;
using sm80::Fragment;
using sm80::kPackBytes;

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kPackChannels = 8;
// Zeros follow a halo, and every read is clamped to them. So this offset reads zeros: a weight of
// zero would not do, since it makes NaN of infinity.
constexpr int kNowhere = 1 << 24;

// A pixel's bytes in shared memory. An odd number of packs keeps ldmatrix free of bank conflicts.
__host__ __device__ constexpr int pitch_of(int channels) { return 2 * channels + kPackBytes; }

constexpr int span_of(int outputs, int stride, int taps, int dilation) {
  return (outputs - 1) * stride + (taps - 1) * dilation + 1;
}

template <class T>
constexpr uint32_t kOnes = std::is_same_v<T, bf16> ? 0x3f803f80 : 0x3c003c00;

struct Spot {
  int image, row, column;

  __device__ __forceinline__ Spot operator+(const Spot& other) const {
    return {image + other.image, row + other.row, column + other.column};
  }
};

// Numbers the spots of a box, columns first.
struct Box {
  FastDivmod rows, columns, size;

  Box(int images, int rows, int columns)
      : rows(rows), columns(columns), size(images * rows * columns) {}

  __host__ __device__ __forceinline__ int count() const { return size.divisor; }

  __device__ __forceinline__ Spot at(int index) const {
    Spot spot;
    spot.image = rows.divmod(spot.row, columns.divmod(spot.column, index));
    return spot;
  }
};

// The tiles that cover a batch of `height` x `width`, and the blocks that share them.
struct Tiles {
  Tiling tiling;
  Box all;

  Tiles(const Tiling& t, int batch, int height, int width)
      : tiling(t),
        all(ceil_div(batch, t.images), ceil_div(height, t.rows), ceil_div(width, t.columns)) {}

  LaunchShape launch_shape(int shared_bytes) const {
    require(shared_bytes == tiling.shared_bytes, "the shared memory that was planned");
    return {int64_t{tiling.slabs} * tiling.workers, kThreads, shared_bytes};
  }

  __device__ __forceinline__ int slab() const { return blockIdx.x % tiling.slabs; }
  __device__ __forceinline__ int worker() const { return blockIdx.x / tiling.slabs; }

  __device__ __forceinline__ Spot corner(int tile) const {
    const Spot spot = all.at(tile);
    return {spot.image * tiling.images, spot.row * tiling.rows, spot.column * tiling.columns};
  }
};

struct Image {
  uint16_t* data;
  int batch, channels, height, width;
  int image_stride, channel_stride, pixel_stride;
  bool is_packed;  // Whether a pixel is whole, aligned packs.

  Image(const void* data, int batch, int channels, int height, int width, bool is_planar)
      : data(static_cast<uint16_t*>(const_cast<void*>(data))),
        batch(batch),
        channels(channels),
        height(height),
        width(width),
        image_stride(channels * height * width),
        channel_stride(is_planar ? height * width : 1),
        pixel_stride(is_planar ? 1 : channels),
        is_packed(!is_planar && channels % kPackChannels == 0) {}

  __device__ __forceinline__ bool has(const Spot& spot) const {
    return (spot.image < batch) & (static_cast<unsigned>(spot.row) < height) &
           (static_cast<unsigned>(spot.column) < width);
  }

  __device__ __forceinline__ int64_t offset(const Spot& spot, int channel = 0) const {
    const unsigned pixel = static_cast<unsigned>(spot.row) * width + spot.column;
    return int64_t{spot.image} * image_stride +
           (pixel * pixel_stride + static_cast<unsigned>(channel) * channel_stride);
  }
};

inline Image x_image(const void* data, const Layer& layer) {
  const Geometry& g = layer.geometry;
  return {data, g.batch, g.channels, g.height, g.width, layer.x_is_planar};
}

inline Image y_image(const void* data, const Layer& layer) {
  const Geometry& g = layer.geometry;
  return {data, g.batch, g.filters, g.out_height, g.out_width, layer.y_is_planar};
}

// The first of x that an output reads.
__device__ __forceinline__ Spot first_read(const Geometry& g, const Spot& output) {
  return {output.image, output.row * g.stride_h - g.pad_h, output.column * g.stride_w - g.pad_w};
}

// Of `count` elements, which may be none or more than two.
__device__ __forceinline__ uint32_t load_pair(const uint16_t* first, int64_t stride, int count) {
  const uint32_t low = count > 0 ? __ldg(first) : 0, high = count > 1 ? __ldg(first + stride) : 0;
  return low | high << 16;
}

// An image with one zero between its pixels, or as it is: 1 or 0 for each direction.
struct Spread {
  int rows, columns;

  // Turns a spot of the spread image into one of the real image, if it has one.
  __device__ __forceinline__ bool find(const Image& image, Spot& spot) const {
    const bool is_between = (spot.row & rows) | (spot.column & columns);
    spot.row >>= rows;
    spot.column >>= columns;
    return image.has(spot) & !is_between;
  }
};

// Calls visit(place in the box, pixel of the batch or -1) in kLanes neighbouring threads for each
// spot. Finding a pixel costs far more than moving a pack, so each of those threads finds another.
template <int kLanes, class Visit>
__device__ __forceinline__ void for_each_pixel(const Image& image, const Box& box,
                                               const Spot& corner, Spread spread, Visit visit) {
  constexpr int kAtOnce = kThreads / kLanes;
  const int own = threadIdx.x / kLanes;
#pragma unroll 1
  for (int first = 0; first < box.count(); first += kThreads) {
    Spot spot = corner + box.at(first + threadIdx.x % kLanes * kAtOnce + own);
    const bool exists = spread.find(image, spot);
    const int found =
        exists ? (spot.image * image.height + spot.row) * image.width + spot.column : -1;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (i % 4 == 0 && first + i * kAtOnce >= box.count()) break;
      visit(first + i * kAtOnce + own, __shfl_sync(kFullWarp, found, i, kLanes));
    }
  }
}

// Starts loading a multiple of kLanes packs of each pixel in a box, with zeros for all that the
// image lacks. kLanes threads share a pixel. `await_tiles` ends it.
template <int kLanes>
__device__ __forceinline__ void load_tile(char* tile, const Image& image, const Box& box,
                                          const Spot& corner, int first_channel, int channels,
                                          Spread spread = {}, int row_gap = 0) {
  const auto offset = [&](int place) {
    return place * pitch_of(channels) + box.columns.div(place) * row_gap;
  };
  if (image.is_packed) {
#pragma unroll 1
    for (int first = 0; first < channels; first += kLanes * kPackChannels) {
      const int c = first + threadIdx.x % kLanes * kPackChannels;
      const bool has_channel = first_channel + c < image.channels;
      const uint16_t* source = image.data + (has_channel ? first_channel + c : 0);
      const uint32_t target = sm80::shared_address(tile) + 2 * c;
      for_each_pixel<kLanes>(image, box, corner, spread, [&](int place, int pixel) {
        sm80::copy_pack(target + offset(place), source + int64_t{max(pixel, 0)} * image.channels,
                        has_channel & (pixel >= 0), place < box.count());
      });
    }
    return sm80::close_copy_group();
  }
  constexpr int kAtOnce = 2 * kPackChannels;
#pragma unroll 1
  for (int i = threadIdx.x; i < box.count() * (channels / kAtOnce); i += kThreads) {
    int pixel;
    const int c = box.size.divmod(pixel, i) * kAtOnce;
    Spot spot = corner + box.at(pixel);
    const int count = spread.find(image, spot) ? image.channels - first_channel - c : 0;
    const uint16_t* source = image.data + image.offset(spot, first_channel + c);
    int stride = image.channel_stride;
    sm80::compute_now(stride);  // Or its multiples would hold registers all through the kernel.
    uint32_t pairs[kAtOnce / 2];
#pragma unroll
    for (int j = 0; j < kAtOnce; j += 2) {
      pairs[j / 2] = load_pair(source + int64_t{j} * stride, stride, count - j);
    }
    auto* target = reinterpret_cast<uint4*>(tile + offset(pixel) + 2 * c);
    target[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    target[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }
}

__device__ __forceinline__ void await_tiles() {
  sm80::await_copy_groups<0>();
  __syncthreads();
}

// The lane's line, for ldmatrix, of 16 pixels by 16 channels: either the pixels' two halves come
// first, or the channels'.
struct Line {
  int pixel, bytes;
};

template <bool kPixelsFirst>
__device__ __forceinline__ Line line_of(int lane) {
  if constexpr (kPixelsFirst) return {lane % 16, lane / 16 * kPackBytes};
  return {lane / 16 * 8 + lane % 8, lane / 8 % 2 * kPackBytes};
}

// The same in all lanes, as the compiler can see.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
}

}  // namespace hpc::conv::narrow
