// Finishes a sum over rows that many blocks began, in a fixed order, so that results repeat.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc {

struct ColumnSum {
  const float* partials;  // Dense [rows, columns]. No rows give zeros.
  int64_t rows;
  int64_t columns;
  void* out;  // [columns] of `dtype`; null skips the sum.
  DType dtype;
};

void column_sum(const Context& context, const ColumnSum& sum);

// Two sums in one launch.
void column_sums(const Context& context, const ColumnSum& first, const ColumnSum& second);

}  // namespace hpc
