#include "attention/backward/sm90/backward.h"
#include "binding/export.h"

namespace hpc::attention::sm90 {
namespace {

void backward(const Context& context, const BackwardParams& params) {
  if (params.sums.data || !queries_find_deltas(params.keys.depth))
    open_rows(context, params.call, params.sums);
  dispatch_half(params.call.forward.dtype, [&]<class T>() {
    dispatch_value<64, 96, 128, 256>(
        params.keys.depth, [&]<int kDepth>() { backward_at<T, kDepth>(context, params); });
  });
  if (params.sums.data) close_query_sums(context, params.call, params.sums);
}

const binding::Export<backward> export_backward("attention_backward_sm90");

}  // namespace
}  // namespace hpc::attention::sm90
