// Takes a gradient back through an activation, and sums the result's columns for the bias.
#pragma once

#include "core/activation.h"
#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"

namespace hpc {

struct EpilogueGradientParams {
  Rows grad;
  Rows saved;       // Absent, with `through`, if there is no activation.
  void* through;    // Dense.
  void* sums;       // May be absent.
  float* partials;  // A row of sums for each chunk; absent if there is only one, or no sums.
  int64_t rows, width;
  int64_t chunk_rows;
  int fold;  // Of the sums' width, how many a row holds. With several, there must be `partials`.
  DType dtype;
  Activation activation;
  bool packed;  // Whether all rows are whole, aligned packs.
};

void epilogue_gradient(const Context& context, const EpilogueGradientParams& params);

}  // namespace hpc
