// A first kernel notes what the row kernel will overwrite or cannot see: the label's logit, and the
// statistic of the last classes. If there are such classes, a third kernel writes their gradient.

// A label out of range fails as in torch, by an assertion on the device.
#undef NDEBUG
#include <cassert>

#include "loss/logits_to_gradient.h"
#include "probability/loss.cuh"

namespace hpc::loss {
namespace {

using namespace probability;

constexpr int kTokenThreads = 128;

struct Token {
  DenseSums rest;
  float label_logit;
  int label;  // Negative if the token is ignored.
  float scale;
  ExpSum<bf16> whole;
};
static_assert(sizeof(Token) == kTokenBytes);

template <class T>
__device__ __forceinline__ float hyperbolic_tangent(float x) {
  if constexpr (!std::is_same_v<T, bf16>) return tanhf(x);
  float y;  // Good to 2^-11, an eighth of a bf16 rounding.
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
struct GradientInPlace : Operands<T, Absent, T> {
  using Statistic = DenseSums;
  struct Finisher {
    float max, normalizer, scale;
    int label;
  };

  LogitsProblem problem;
  float inverse_softcap;
  Token* tokens;

  // The variant serves a soft cap, smoothing or both.
  __device__ bool variant() const { return problem.softcap > 0 || problem.floor > 0; }

  template <bool kGeneral>
  __device__ float measured(float x) const {
    if (!kGeneral || problem.softcap == 0) return x;
    return problem.softcap * hyperbolic_tangent<T>(x * inverse_softcap);
  }

  template <bool kGeneral>
  __device__ void add(Statistic& statistic, float x, float, int) const {
    x = measured<kGeneral>(x);
    statistic.exps.add(x);
    if constexpr (kGeneral) {
      statistic.mass += problem.floor;
      statistic.gap -= problem.floor * (x - statistic.exps.max);
    }
  }

  __device__ void report(Statistic row, int64_t sample) const {
    Token& token = tokens[sample];
    row = Statistic::merge(row, token.rest);
    token.whole = row.exps;
    float loss = problem.kept * (row.exps.max - token.label_logit) + row.exps.sum.log();
    if (problem.floor > 0) loss += row.gap;
    reinterpret_cast<Term*>(problem.terms)[sample] = token.label < 0 ? Term{} : Term{loss, 1};
  }

  __device__ Finisher finisher(ExpSum<bf16> whole, const Token& token) const {
    return {whole.max, 1 / whole.sum.value, token.scale, token.label};
  }

  __device__ Finisher finisher(Statistic row, int64_t sample) const {
    return finisher(ExpSum<bf16>::merge(row.exps, tokens[sample].rest.exps), tokens[sample]);
  }

  template <bool kGeneral>
  __device__ float finish(const Finisher& row, float x, float, int index) const {
    x = measured<kGeneral>(x);
    const float coefficient = problem.floor + (index == row.label ? problem.kept : 0.0f);
    const float gradient = row.scale * fmaf(exp_below(x, row.max), row.normalizer, -coefficient);
    if (!kGeneral || problem.softcap == 0) return gradient;
    const float tangent = x * inverse_softcap;
    return gradient * fmaf(-tangent, tangent, 1.0f);
  }
};

// A warp takes a token, here and in `close_kernel`.
template <class T>
__global__ void __launch_bounds__(kTokenThreads)
    open_kernel(const __grid_constant__ GradientInPlace<T> operation, int64_t count) {
  const LogitsProblem& problem = operation.problem;
  const int64_t sample = (int64_t{blockIdx.x} * kTokenThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_prior_kernels();
  if (sample >= count) return;
  const T* logits = static_cast<const T*>(problem.logits) + sample * problem.classes;
  const T* rest = static_cast<const T*>(problem.rest) + sample * problem.rest_classes;
  DenseSums sums = DenseSums::identity();
  for (int i = lane; i < problem.rest_classes; i += kWarpSize) {
    DenseSums one = DenseSums::identity();
    one.announce(operation.template measured<true>(rest[i]));
    operation.template add<true>(one, rest[i], 0, i);
    sums = DenseSums::merge(sums, one);
  }
  Token token{merge_lanes(sums), 0, -1, 0};
  if (lane != 0) return;
  const int64_t label = problem.labels[sample];
  const bool is_class = label >= 0 && label < problem.classes + problem.rest_classes;
  assert((is_class || label == problem.ignore_index) &&
         "hpc_ops.linear_cross_entropy: a target is not a class, nor ignore_index");
  if (is_class && label != problem.ignore_index) {
    const T logit = label < problem.classes ? logits[label] : rest[label - problem.classes];
    token.label_logit = operation.template measured<true>(logit);
    token.label = static_cast<int>(label);
    token.scale = problem.scale * (problem.scales ? problem.scales[sample] : 1.0f);
  }
  operation.tokens[sample] = token;
}

template <class T>
__global__ void __launch_bounds__(kTokenThreads)
    close_kernel(const __grid_constant__ GradientInPlace<T> operation, int64_t count) {
  const LogitsProblem& problem = operation.problem;
  const int64_t sample = (int64_t{blockIdx.x} * kTokenThreads + threadIdx.x) / kWarpSize;
  await_prior_kernels();
  if (sample >= count) return;
  const Token& token = operation.tokens[sample];
  const auto finisher = operation.finisher(token.whole, token);
  T* rest = static_cast<T*>(problem.rest) + sample * problem.rest_classes;
  for (int i = threadIdx.x % kWarpSize; i < problem.rest_classes; i += kWarpSize) {
    rest[i] =
        static_cast<T>(operation.template finish<true>(finisher, rest[i], 0, problem.classes + i));
  }
}

}  // namespace

void logits_to_gradient(const Context& context, const LogitsToGradientParams& params) {
  const LogitsProblem& problem = params.problem;
  const RowTiling& tiling = params.layout.rows;
  const LaunchShape by_token{ceil_div(tiling.rows, kTokenThreads / kWarpSize), kTokenThreads};
  dispatch_float(params.dtype, [&]<class T>() {
    const GradientInPlace<T> operation{{{problem.logits, problem.classes}, {}, problem.logits},
                                       problem,
                                       problem.softcap > 0 ? 1 / problem.softcap : 0,
                                       static_cast<Token*>(params.tokens)};
    launch<open_kernel<T>>(context, by_token, operation, tiling.rows);
    run_on_rows<4, 9>(context, operation, tiling, params.layout.ahead, params.workspace);
    if (problem.rest_classes) launch<close_kernel<T>>(context, by_token, operation, tiling.rows);
  });
}

}  // namespace hpc::loss
