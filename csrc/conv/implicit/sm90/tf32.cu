#include "conv/implicit/sm90/gather.cuh"

namespace hpc::sm90::conv {

template void gather_by<Method::kTf32>(const Context&, const GatherParams&);

}  // namespace hpc::sm90::conv
