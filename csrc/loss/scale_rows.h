// Multiplies a gradient by the loss's own, which is known only on the device.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc::loss {

struct ScaleRowsParams {
  void* out;            // Dense, as is
  const void* in;       // this, which may be `out`.
  const float* scales;  // One for each row.
  int64_t count, width;
  DType dtype;
  bool widened;  // Whether `in` is fp32, whatever `out` is.
  bool packed;   // Whether all rows are aligned, and whole packs of `out`.
};

void scale_rows(const Context& context, const ScaleRowsParams& params);

}  // namespace hpc::loss
