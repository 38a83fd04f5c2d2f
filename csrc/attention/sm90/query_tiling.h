#pragma once

#include "attention/schedule.h"

namespace hpc::attention::sm90 {

// Filled from `QueryTiling` in hpc_ops/attention/routes/query_tiling.py.
struct QueryTiling {
  int depth, rows, keys;
  bool general;
  int cluster;  // Heads of one group, which share their loads.
  Dealing dealing;
};

}  // namespace hpc::attention::sm90
