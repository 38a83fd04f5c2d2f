#include "core/matrices.h"

#include "core/context.h"
#include "core/error.h"

namespace hpc {

CUtensorMap tensor_map(const Matrices& matrices, int element_bytes, int batch, int rows,
                       int columns, int box_lines, bool rounds_to_tf32) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const auto [stride, batch_stride, row_major] = matrices.layout;
  const cuuint64_t sizes[] = {cuuint64_t(row_major ? columns : rows),
                              cuuint64_t(row_major ? rows : columns),
                              cuuint64_t(batch_stride ? batch : 1)};
  const cuuint64_t strides[] = {cuuint64_t(stride * element_bytes),
                                cuuint64_t((batch_stride ? batch_stride : stride) * element_bytes)};
  const cuuint32_t box[] = {cuuint32_t(kBoxBytes / element_bytes), cuuint32_t(box_lines), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto type = rounds_to_tf32       ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                    : element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                         : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(matrices.data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "a layout that the copy engine accepts");
  return map;
}

}  // namespace hpc
