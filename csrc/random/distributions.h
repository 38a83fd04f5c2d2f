#pragma once

#include "core/context.h"
#include "core/philox_key.h"
#include "core/walk.h"

namespace hpc::sampling {

struct SampleParams {
  MapCall call;
  PhiloxKey key;
};

struct DistributionParams {
  MapCall call;
  PhiloxKey key;
  float first;
  float second;
};

// 32 random bits for each element.
void bits(const Context& context, const SampleParams& params);
// In [first, second), both of which the output's dtype holds exactly.
void uniform(const Context& context, const DistributionParams& params);
// With mean `first` and standard deviation `second`.
void normal(const Context& context, const DistributionParams& params);
// The exponential of that.
void log_normal(const Context& context, const DistributionParams& params);
// rates -> counts
void poisson(const Context& context, const SampleParams& params);

}  // namespace hpc::sampling
