// Loads consecutive positions of a walk over images, through the copy engine's im2col mode.
#pragma once

#include <cutlass/fast_math.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/images.h"

namespace hpc::sm90::conv {

struct Pixel {
  int image, row, column;
};

// Must be part of a __grid_constant__ kernel parameter.
class PixelSource {
 public:
  PixelSource(const void* data, const PixelWalk& walk, int element_bytes, int box_pixels)
      : map_(pixel_map(data, walk, element_bytes, box_pixels)),
        walk_(walk),
        rows_(walk.rows.positions),
        columns_(walk.columns.positions) {}

  __host__ __device__ int positions() const {
    return walk_.images.size * rows_.divisor * columns_.divisor;
  }

  __device__ __forceinline__ void prefetch_map() const { cute::prefetch_tma_descriptor(&map_); }

  __device__ __forceinline__ Pixel in_grid(int position) const {
    Pixel pixel;
    pixel.image = rows_.divmod(pixel.row, columns_.divmod(pixel.column, position));
    return pixel;
  }

  __device__ __forceinline__ Pixel in_images(int position) const {
    const Pixel pixel = in_grid(position);
    return {pixel.image, walk_.rows.first + pixel.row * walk_.rows.step,
            walk_.columns.first + pixel.column * walk_.columns.step};
  }

  // `start` comes from `in_images`. Every pixel of the box is moved by the offsets.
  __device__ __forceinline__ void load(void* target, uint64_t* barrier, int channel,
                                       const Pixel& start, int row_offset = 0,
                                       int column_offset = 0) const {
    if (walk_.is_line) {
      cute::SM90_TMA_LOAD_IM2COL_3D::copy(&map_, barrier, target, channel, start.column,
                                          start.image, column_offset);
    } else {
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map_, barrier, target, channel, start.column, start.row,
                                          start.image, column_offset, row_offset);
    }
  }

 private:
  CUtensorMap map_;
  PixelWalk walk_;
  cutlass::FastDivmod rows_, columns_;
};

}  // namespace hpc::sm90::conv
