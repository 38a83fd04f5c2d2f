#include "core/matrices.h"

#include <algorithm>

#include "core/context.h"
#include "core/error.h"
#include "core/images.h"

namespace hpc {

namespace {

CUtensorMapDataType data_type(int element_bytes, bool rounds_to_tf32) {
  return rounds_to_tf32       ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
         : element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
         : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                              : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

template <size_t kRank>
CUtensorMap encoded(const void* data, int element_bytes, const std::array<int, kRank>& sizes,
                    const std::array<int64_t, kRank - 1>& stride_bytes, int box_lines,
                    bool rounds_to_tf32) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  cuuint64_t wide_sizes[kRank], strides[kRank - 1];
  std::ranges::copy(sizes, wide_sizes);
  std::ranges::copy(stride_bytes, strides);
  const cuuint32_t box[] = {cuuint32_t(kBoxBytes / element_bytes), cuuint32_t(box_lines), 1, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const auto type = data_type(element_bytes, rounds_to_tf32);
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, kRank, const_cast<void*>(data), wide_sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "a layout that the copy engine accepts");
  return map;
}

}  // namespace

CUtensorMap tensor_map(const Matrices& matrices, int element_bytes, int batch, int rows,
                       int columns, int box_lines, bool rounds_to_tf32) {
  const auto [stride, batch_stride, row_major] = matrices.layout;
  return encoded<3>(
      matrices.data, element_bytes,
      {row_major ? columns : rows, row_major ? rows : columns, batch_stride ? batch : 1},
      {stride * element_bytes, (batch_stride ? batch_stride : stride) * element_bytes}, box_lines,
      rounds_to_tf32);
}

CUtensorMap tensor_map(const void* data, int element_bytes, const std::array<int, 5>& sizes,
                       const std::array<int64_t, 4>& stride_bytes, int box_lines) {
  return encoded<5>(data, element_bytes, sizes, stride_bytes, box_lines, false);
}

CUtensorMap filter_map(const void* data, const FilterLayout& layout, int element_bytes,
                       int box_lines) {
  const auto& [dense, lines, taps, groups, parts] = layout;
  return encoded<5>(data, element_bytes, {dense, lines.size, taps.size, groups.size, parts.size},
                    {lines.stride * element_bytes, taps.stride * element_bytes,
                     groups.stride * element_bytes, parts.stride * element_bytes},
                    box_lines, element_bytes == 4);
}

CUtensorMap pixel_map(const void* data, const PixelWalk& walk, int element_bytes, int box_pixels) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(
      driver_function("cuTensorMapEncodeIm2col"));
  const int axes = walk.is_line ? 1 : 2;
  cuuint64_t sizes[4] = {cuuint64_t(walk.channels)}, strides[3];
  cuuint32_t steps[] = {1, 1, 1, 1};
  int lower[2], upper[2];
  for (int i = 0; i < axes; ++i) {
    const WalkedAxis& axis = i ? walk.rows : walk.columns;
    sizes[1 + i] = axis.extent.size;
    strides[i] = axis.extent.stride * element_bytes;
    steps[1 + i] = axis.step;
    lower[i] = axis.first;
    upper[i] = axis.first + (axis.positions - 1) * axis.step + 1 - axis.extent.size;
  }
  sizes[1 + axes] = walk.images.size;
  strides[axes] = walk.images.stride * element_bytes;
  CUtensorMap map;
  const CUresult status =
      encode(&map, data_type(element_bytes, element_bytes == 4), 2 + axes, const_cast<void*>(data),
             sizes, strides, lower, upper, kBoxBytes / element_bytes, box_pixels, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "images that the copy engine accepts");
  return map;
}

}  // namespace hpc
