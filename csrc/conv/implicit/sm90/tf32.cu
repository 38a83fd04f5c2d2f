#include "conv/implicit/sm90/correlate.cuh"
#include "conv/implicit/sm90/gather.cuh"

namespace hpc::sm90::conv {

template void gather_by<Method::kTf32>(const Context&, const GatherParams&);
template void correlate_by<Method::kTf32>(const Context&, const CorrelationParams&);

}  // namespace hpc::sm90::conv
