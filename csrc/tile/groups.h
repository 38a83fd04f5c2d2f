// A dimension cut into consecutive groups, by offsets that stay on the device.
#pragma once

namespace hpc {

// A group ends at the greatest offset so far, held within [0, total], so any offsets are safe.
// What lies past the last group is the tail, which counts as group `count`.
struct Groups {
  const int* offsets;
  int count;
  int total;
};

}  // namespace hpc
