// A convolution's operands as the copy engine sees them: lines of dense channels. Addresses and
// strides must be multiples of 16 bytes, and fp32 values are rounded to TF32 as they are loaded.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace hpc {

// These structs are filled from hpc_ops/conv/routes/hopper/operands.py.

struct Extent {
  int size;
  int64_t stride;  // In elements.
};

struct WalkedAxis {
  Extent extent;
  int first, step, positions;  // Positions outside the extent hold zeros.
};

// Visits a grid of positions in each image, row by row.
struct PixelWalk {
  int channels;
  Extent images;
  WalkedAxis rows, columns;
  bool is_line;  // Whether there are no rows to speak of, which allows far wider padding.
  bool streams;  // Whether L2 should drop the pixels before anything else.
};

struct FilterLayout {
  int dense;
  Extent lines, taps, groups, parts;
};

// For loads in im2col mode, each of `box_pixels` consecutive positions, as swizzled lines.
CUtensorMap pixel_map(const void* data, const PixelWalk& walk, int element_bytes, int box_pixels);

// Coordinates are in the order of the layout's fields.
CUtensorMap filter_map(const void* data, const FilterLayout& layout, int element_bytes,
                       int box_lines);

}  // namespace hpc
