// The router of a mixture of experts: scores, top-k and renormalising, and their gradient.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"

namespace hpc {

struct Routing {
  Rows logits;
  DType dtype;
  int64_t tokens;
  int experts;
  int k;
  bool sigmoid;  // Or else softmax.
  bool renormalize;
};

struct RouteParams {
  Routing routing;
  void* weights;        // Contiguous [tokens, k].
  int64_t* expert_ids;  // Likewise.
};

struct RouteBackwardParams {
  Routing routing;
  Rows grad_weights;
  Rows expert_ids;
  void* grad_logits;  // Contiguous [tokens, experts].
};

void moe_route(const Context& context, const RouteParams& params);
// Writes only the weights, of experts that `expert_ids` already lists, best first.
void moe_weigh(const Context& context, const RouteParams& params);
void moe_route_backward(const Context& context, const RouteBackwardParams& params);

}  // namespace hpc
