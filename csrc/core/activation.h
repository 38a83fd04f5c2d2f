#pragma once

namespace hpc {

// In the order of ACTIVATIONS in hpc_ops/runtime/activations.py.
enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu, kSigmoid };

}  // namespace hpc
