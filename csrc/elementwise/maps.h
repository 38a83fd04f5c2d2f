// The elementwise launchers. Unless a comment says otherwise, all of a call's dtypes are the same.
#pragma once

#include "core/activation.h"
#include "core/context.h"
#include "core/philox_key.h"
#include "core/walk.h"

namespace hpc::elementwise {

struct ActivationParams {
  MapCall call;
  Activation kind;
};

// x -> y
void activation_forward(const Context& context, const ActivationParams& params);
// saved, grad -> the gradient of x
void activation_backward(const Context& context, const ActivationParams& params);
// gate, up -> activation(gate) * up
void gated_forward(const Context& context, const ActivationParams& params);
// gate, up, grad -> the gradients of gate and up
void gated_backward(const Context& context, const ActivationParams& params);

struct LinearParams {
  MapCall call;
  float a;
  float b;
};

// x, y -> a * x + b * y, where y may have any dtype
void axpby(const Context& context, const LinearParams& params);
// grad -> a * grad, b * grad
void axpby_backward(const Context& context, const LinearParams& params);
// x -> a * x + b
void affine(const Context& context, const LinearParams& params);

struct FillParams {
  MapCall call;
  float value;
};

void fill(const Context& context, const FillParams& params);

struct CastParams {
  MapCall call;
};

// x -> x in any dtype; in its own, every bit is kept
void cast(const Context& context, const CastParams& params);

struct DropoutParams {
  MapCall call;
  PhiloxKey key;
  uint32_t threshold;  // An element is dropped if its random word is below this.
  float scale;
};

void dropout(const Context& context, const DropoutParams& params);

}  // namespace hpc::elementwise
