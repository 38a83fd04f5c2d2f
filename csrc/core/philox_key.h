#pragma once

#include <cstdint>

namespace hpc {

// Where a call's random stream comes from. Filled from `draw_key` in hpc_ops/elementwise/philox.py.
struct PhiloxKey {
  const int64_t* drawn;  // Two numbers that torch.randint drew on the device, or null.
  int64_t seed;          // If null, the state of the generator that would have drawn them.
  int64_t offset;
};

}  // namespace hpc
