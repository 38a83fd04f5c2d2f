// From run-time values to template arguments.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/error.h"

namespace hpc {

using bf16 = __nv_bfloat16;
using fp16 = __half;

// In the order of DTYPE_CODES in hpc_ops/runtime/layout.py.
enum class DType : int { kBf16, kFp16, kFp32 };

// Each dispatcher calls a template lambda: dispatch_float(dtype, [&]<class T>() { ... }).
template <class Body>
void dispatch_half(DType dtype, Body&& body) {
  require(dtype == DType::kBf16 || dtype == DType::kFp16, "a 16-bit dtype");
  if (dtype == DType::kBf16) return body.template operator()<bf16>();
  body.template operator()<fp16>();
}

template <class Body>
void dispatch_float(DType dtype, Body&& body) {
  if (dtype == DType::kFp32) return body.template operator()<float>();
  dispatch_half(dtype, body);
}

// dispatch_value<1, 2, 4>(count, [&]<int kCount>() { ... }); bools and enums work too.
template <auto... kChoices, class Value, class Body>
void dispatch_value(Value value, Body&& body) {
  const bool found = ((value == kChoices && (body.template operator()<kChoices>(), true)) || ...);
  require(found, "a configuration that was compiled");
}

}  // namespace hpc
