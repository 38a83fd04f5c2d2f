#pragma once

#include "core/context.h"

namespace hpc {

struct ClusterQuery {
  int cluster;
};

// How many clusters of this size run at once, when each block fills a multiprocessor.
int resident_clusters(const Context& context, const ClusterQuery& query);

}  // namespace hpc
