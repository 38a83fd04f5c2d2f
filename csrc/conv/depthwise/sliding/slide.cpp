#include "conv/depthwise/depthwise.h"

namespace hpc::conv::depthwise {

// Each dtype's kernels are compiled in a file of their own.
template <class T>
void slide_as(const Context& context, const Tiled<Strips>& params);

void slide(const Context& context, const Tiled<Strips>& params) {
  dispatch_float(params.task.pass.dtype, [&]<class T>() { slide_as<T>(context, params); });
  finish_gradients(context, params.task);
}

}  // namespace hpc::conv::depthwise
