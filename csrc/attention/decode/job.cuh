// The kernel's parameters. It is short of time before its first load, so the host prepares
// divisions.
#pragma once

#include <algorithm>

#include "attention/decode/decode.h"
#include "device/pack.cuh"

namespace hpc::attention::decode {

// Exact for dividends from 0 to 2^31.
class Divisor {
 public:
  explicit Divisor(int value) : value_(std::max(value, 1)), reciprocal_(~0u / value_) {}

  friend __device__ __forceinline__ int operator/(unsigned dividend, const Divisor& divisor) {
    const unsigned low = __umulhi(dividend, divisor.reciprocal_);
    return low + (dividend - low * divisor.value_ >= divisor.value_);
  }

 private:
  unsigned value_, reciprocal_;
};

struct Job : DecodeParams {
  explicit Job(const DecodeParams& params)
      : DecodeParams(params),
        group(call.size.heads / call.size.kv_heads),
        by_group(group),
        by_kv_heads(call.size.kv_heads),
        by_page_size(call.cache.paging.page_size),
        by_warps(shape.warps),
        by_row_tiles(shape.row_tiles),
        by_hands(shape.hands),
        by_team(shape.team) {}

  // Those that attend.
  __device__ __forceinline__ int threads() const { return shape.warps * kWarpSize; }

  int group;  // The heads for each key head.
  Divisor by_group, by_kv_heads, by_page_size, by_warps, by_row_tiles, by_hands, by_team;
};

}  // namespace hpc::attention::decode
