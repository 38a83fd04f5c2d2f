// One warp routes one token. Both scores rise with the logit, so experts are chosen by logit, and
// only the chosen ones need a score.
#include "core/launch.cuh"
#include "device/row_reducer.cuh"
#include "device/warp_select.cuh"
#include "moe/route.h"

namespace hpc {
namespace {

__device__ __forceinline__ float warp_sum(float value) {
  return merge_lanes(Sums<1>{value}).values[0];
}

// A token's scores up to a common factor. Where they are to be normalised, the factor keeps the
// best one near 1, so that their sum neither overflows nor vanishes.
class Scores {
 public:
  __device__ __forceinline__ Scores(const Routing& routing, float best_logit)
      : sigmoid_(routing.sigmoid),
        shift_(sigmoid_ ? (routing.renormalize ? fminf(best_logit, 0.f) : 0.f) : best_logit) {}

  __device__ __forceinline__ float softmax(float logit) const { return expf(logit - shift_); }

  __device__ __forceinline__ float operator()(float logit) const {
    if (!sigmoid_) return softmax(logit);
    return __fdividef(expf(fminf(logit, 0.f) - shift_), 1.f + expf(-fabsf(logit)));
  }

  // The derivative of the score's logarithm.
  __device__ __forceinline__ float log_slope(float logit) const {
    return sigmoid_ ? 1.f / (1.f + expf(logit)) : 1.f;
  }

 private:
  bool sigmoid_;
  float shift_;
};

// Shares the numbers below `count` among a warp's lanes.
template <int kUnroll = 1, class Visit>
__device__ __forceinline__ void across_lanes(int count, Visit visit) {
#pragma unroll kUnroll
  for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) visit(i);
}

// This lane's part of the softmax's denominator.
template <class T>
__device__ __forceinline__ float softmax_share(const Scores& scores, const T* logits, int experts) {
  float total = 0.f;
  across_lanes<4>(experts,
                  [&](int expert) { total += scores.softmax(static_cast<float>(logits[expert])); });
  return total;
}

template <class T, int kUnroll, class Id>
__device__ __forceinline__ void write_weights(const RouteParams& params, int64_t token,
                                              const Id* chosen) {
  const Routing& routing = params.routing;
  const T* logits = routing.logits.row<T>(token);
  const auto logit_of = [&](int rank) { return static_cast<float>(logits[chosen[rank]]); };
  const Scores scores(routing, logit_of(0));
  float total = 0.f;
  if (routing.renormalize) {
    across_lanes<kUnroll>(routing.k, [&](int rank) { total += scores(logit_of(rank)); });
  } else if (!routing.sigmoid) {
    total = softmax_share(scores, logits, routing.experts);
  }
  total = routing.renormalize || !routing.sigmoid ? warp_sum(total) : 1.f;
  T* weights = static_cast<T*>(params.weights) + token * routing.k;
  across_lanes(routing.k,
               [&](int rank) { weights[rank] = static_cast<T>(scores(logit_of(rank)) / total); });
}

template <class T, int kGroups>
__global__ void __launch_bounds__(kSelectThreads, WarpSelect<kGroups>::kResidentBlocks)
    moe_route_kernel(const __grid_constant__ RouteParams params) {
  const Routing& routing = params.routing;
  const int64_t token = row_of_warp();
  const int k = routing.k;
  await_prior_kernels();
  if (__any_sync(kFullWarp, token >= routing.tokens)) return;

  const T* logits = routing.logits.row<T>(token);
  const WarpSelect<kGroups> row(logits, 1, routing.experts);
  const uint32_t* chosen = row.select(k, Order(true));
  across_lanes(k, [&](int rank) { params.expert_ids[token * k + rank] = chosen[rank]; });
  write_weights<T, 1>(params, token, chosen);
}

template <class T>
__global__ void __launch_bounds__(kSelectThreads)
    moe_weigh_kernel(const __grid_constant__ RouteParams params) {
  const Routing& routing = params.routing;
  const int64_t token = row_of_warp();
  await_prior_kernels();
  if (token >= routing.tokens) return;
  write_weights<T, 4>(params, token, params.expert_ids + token * routing.k);
}

// Weights are computed again in fp32: the stored ones were rounded.
template <class T>
__global__ void __launch_bounds__(kSelectThreads)
    moe_route_backward_kernel(const __grid_constant__ RouteBackwardParams params) {
  const Routing& routing = params.routing;
  const int64_t token = row_of_warp();
  const int k = routing.k, experts = routing.experts;
  await_prior_kernels();
  if (token >= routing.tokens) return;

  const T* logits = routing.logits.row<T>(token);
  const T* grad_weights = params.grad_weights.row<T>(token);
  const int64_t* ids = params.expert_ids.row<int64_t>(token);
  T* grad_logits = static_cast<T*>(params.grad_logits) + token * experts;
  // The op can be called with any ids, and must stay inside the row.
  const auto expert_at = [&](int rank) {
    return min(static_cast<uint32_t>(ids[rank]), experts - 1u);
  };
  const auto logit_of = [&](int expert) { return static_cast<float>(logits[expert]); };
  const Scores scores(routing, logit_of(expert_at(0)));
  const bool over_all = !routing.renormalize && !routing.sigmoid;
  // Weights that sum to 1 ignore a constant in their gradients. Taking off the best expert's avoids
  // cancellation when its weight is near 1.
  const float pivot = routing.renormalize ? static_cast<float>(grad_weights[0]) : 0.f;
  const auto grad_at = [&](int rank) { return static_cast<float>(grad_weights[rank]) - pivot; };

  // A normalised weight also falls as the others rise, by the weighted mean of the gradients.
  float total = 1.f, mean_grad = 0.f;
  if (routing.renormalize || over_all) {
    total = over_all ? softmax_share(scores, logits, experts) : 0.f;
    across_lanes(k, [&](int rank) {
      const float score = scores(logit_of(expert_at(rank)));
      if (!over_all) total += score;
      mean_grad += score * grad_at(rank);
    });
    total = warp_sum(total);
    mean_grad = warp_sum(mean_grad) / total;
  }

  if (over_all) {
    const float scale = -mean_grad / total;
    across_lanes<4>(experts, [&](int expert) {
      grad_logits[expert] = static_cast<T>(scores.softmax(logit_of(expert)) * scale);
    });
  } else {
    across_lanes<4>(experts, [&](int expert) { grad_logits[expert] = T{}; });
  }
  __syncwarp();
  across_lanes(k, [&](int rank) {
    const int expert = expert_at(rank);
    const float logit = logit_of(expert);
    const float slope = scores(logit) / total * scores.log_slope(logit);
    grad_logits[expert] = static_cast<T>(slope * (grad_at(rank) - mean_grad));
  });
}

}  // namespace

void moe_route(const Context& context, const RouteParams& params) {
  const Routing& routing = params.routing;
  dispatch_float(routing.dtype, [&]<class T>() {
    dispatch_groups(routing.experts, [&]<int kGroups>() {
      const LaunchShape shape = WarpSelect<kGroups>::launch_shape(routing.tokens, routing.k);
      launch<moe_route_kernel<T, kGroups>>(context, shape, params);
    });
  });
}

void moe_weigh(const Context& context, const RouteParams& params) {
  dispatch_float(params.routing.dtype, [&]<class T>() {
    launch<moe_weigh_kernel<T>>(context, warp_for_each_row(params.routing.tokens), params);
  });
}

void moe_route_backward(const Context& context, const RouteBackwardParams& params) {
  dispatch_float(params.routing.dtype, [&]<class T>() {
    launch<moe_route_backward_kernel<T>>(context, warp_for_each_row(params.routing.tokens), params);
  });
}

}  // namespace hpc
