// What a gated product writes.
#pragma once

#include "core/activation.h"

namespace hpc {

// Every row is a whole number of aligned packs.
struct GatedOutput {
  void* out;
  // The two products, if they are to be kept. Without `ups`, each row of `gates` holds both.
  void *gates, *ups;
  Activation activation;
};

}  // namespace hpc
