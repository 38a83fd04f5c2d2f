#pragma once

#include <cstdint>

namespace hpc {

// Names one call's random stream. Filled from `draw_key` in hpc_ops/elementwise/philox.py.
struct PhiloxKey {
  const int64_t* drawn;  // The seed and the call on the device, or null if they are given here.
  int64_t seed;
  int64_t call;
};

}  // namespace hpc
