// Loads consecutive positions of a walk over images, through the copy engine's im2col mode.
#pragma once

#include <cutlass/fast_math.h>

#include "core/images.h"
#include "tile/sm90/loader.cuh"

namespace hpc::sm90::conv {

struct Pixel {
  int image, row, column;
};

// Must be part of a __grid_constant__ kernel parameter.
class PixelSource {
 public:
  PixelSource(const void* data, const PixelWalk& walk, int element_bytes, int box_pixels)
      : map_(pixel_map(data, walk, element_bytes, box_pixels)),
        hint_(
            static_cast<uint64_t>(walk.streams ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL)),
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
    const uint32_t to = cute::cast_smem_ptr_to_uint(target);
    const uint32_t full = cute::cast_smem_ptr_to_uint(barrier);
    const uint16_t across = column_offset, down = row_offset;
    if (walk_.is_line) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], {%6}, %7;" ::"r"(to),
          "l"(&map_), "r"(full), "r"(channel), "r"(start.column), "r"(start.image), "h"(across),
          "l"(hint_)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}, %9;" ::"r"(to),
          "l"(&map_), "r"(full), "r"(channel), "r"(start.column), "r"(start.row), "r"(start.image),
          "h"(across), "h"(down), "l"(hint_)
          : "memory");
    }
  }

 private:
  CUtensorMap map_;
  uint64_t hint_;
  PixelWalk walk_;
  cutlass::FastDivmod rows_, columns_;
};

}  // namespace hpc::sm90::conv
