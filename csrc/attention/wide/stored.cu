#include <algorithm>

#include "attention/scores.cuh"
#include "attention/slopes.cuh"
#include "attention/wide/stored.h"
#include "device/row_reducer.cuh"

namespace hpc::attention::wide {
namespace {

constexpr int kLeastThreads = 256, kMostThreads = 1024;

struct Peak {
  float value;

  static __device__ __forceinline__ Peak identity() { return {-INFINITY}; }
  static __device__ __forceinline__ Peak merge(Peak first, Peak second) {
    return {fmaxf(first.value, second.value)};
  }
};

// A thread's share of one query's scores.
class ScoreRow {
 public:
  __device__ __forceinline__ ScoreRow(const AttentionCall& call, const RowTiling& tiling,
                                      const Dropout& dropout)
      : index(blockIdx.x * thread_quotient(blockDim.x, tiling.threads) +
              thread_quotient(threadIdx.x, tiling.threads)),
        exists(index < tiling.rows),
        call_(call),
        dropout_(dropout),
        philox_(dropout.open()),
        threads_(tiling.threads),
        first_(threadIdx.x & (threads_ - 1)) {
    const unsigned lane = index / call.size.queries;
    row_ = index % call.size.queries, head_ = lane % call.size.heads;
    batch_ = lane / call.size.heads;
  }

  const unsigned index;  // As in `lse`.
  const bool exists;

  __device__ __forceinline__ bool leads() const { return exists && first_ == 0; }

  __device__ __forceinline__ float sink() const {
    return call_.scoring.sinks ? call_.scoring.sinks[head_] : -INFINITY;
  }

  template <class Visit>
  __device__ __forceinline__ void for_keys(Visit visit) const {
#pragma unroll 2
    for (int key = first_; exists && key < call_.size.keys; key += threads_) visit(key);
  }

  // Stores the scores, and returns the row's largest logit, or zero if it has none.
  __device__ __forceinline__ float score(const float* __restrict__ products,
                                         float* __restrict__ scores, RowReducer& reducer) const {
    const Scoring& scoring = call_.scoring;
    const Range seen = Sequence::whole(call_.size, batch_).keys_seen(scoring.band, row_, row_);
    float peak = sink();
    for_keys([&](int key) {
      float own[] = {products[index * call_.size.keys + key]};
      scale_and_cap<float>(own, scoring);
      bool is_visible = seen.begin <= key && key < seen.end;
      if (scoring.mask.is_additive()) {
        own[0] += scoring.mask.values.row<float>(batch_, head_, row_)[key];
      } else if (scoring.mask.exists()) {
        is_visible &= scoring.mask.values.row<uint8_t>(batch_, head_, row_)[key] != 0;
      }
      peak = fmaxf(peak, scores[key] = is_visible ? own[0] : -INFINITY);
    });
    peak = reducer.within_part(Peak{peak}).value;
    return peak == -INFINITY ? 0.0f : peak;
  }

  // What dropout multiplies a weight by: it draws as the lane that would hold it in a square.
  __device__ __forceinline__ float share(int key) const {
    if (!dropout_.is_on()) return call_.scoring.dropout.rescale;
    const uint64_t square = dropout_.counter(batch_, head_, row_ & -16, key & -16) / kWarpSize;
    const auto [words] =
        dropout_.square<false>(philox_, square * kWarpSize + row_ % 8 * 4 + key % 8 / 2);
    const uint32_t pair =
        key & 8 ? (row_ & 8 ? words[3] : words[2]) : (row_ & 8 ? words[1] : words[0]);
    return pair >> key % 2 * 16 & 1 ? call_.scoring.dropout.rescale : 0.0f;
  }

 private:
  const AttentionCall& call_;
  const Dropout& dropout_;
  const Philox philox_;
  const int threads_, first_;
  int batch_, head_, row_;
};

__device__ __forceinline__ float normalised(float term, float total) {
  return total == 0.0f ? 0.0f : __fdividef(term, total);
}

__global__ void __launch_bounds__(kMostThreads, 1)
    stored_weights_kernel(const __grid_constant__ StoredWeightsParams params,
                          const __grid_constant__ RowTiling tiling,
                          const __grid_constant__ Dropout dropout) {
  const AttentionCall& call = params.call;
  const RowMeeting meeting{};
  RowReducer reducer(tiling, meeting);
  await_prior_kernels();
  const ScoreRow row(call, tiling, dropout);
  float* weights = params.weights + int64_t{row.index} * params.rows.pitch;
  const float peak = row.score(params.products, weights, reducer);
  Sums<1> own = {};
  row.for_keys([&](int key) { own.values[0] += expf(weights[key] - peak); });
  const float total = reducer.within_part(own).values[0] + expf(row.sink() - peak);
  row.for_keys([&](int key) {
    weights[key] = normalised(expf(weights[key] - peak), total) * row.share(key);
  });
  if (!row.leads()) return;
  call.lse[row.index] = logf(total) + (call.peaks ? 0.0f : peak);
  if (call.peaks) call.peaks[row.index] = peak;
}

// Takes nothing from the forward pass, whose scores may have been rounded otherwise.
__global__ void __launch_bounds__(kMostThreads, 1)
    stored_slopes_kernel(const __grid_constant__ StoredSlopesParams params,
                         const __grid_constant__ RowTiling tiling,
                         const __grid_constant__ Dropout dropout) {
  const BackwardCall& call = params.call;
  const RowMeeting meeting{};
  RowReducer reducer(tiling, meeting);
  await_prior_kernels();
  const ScoreRow row(call.forward, tiling, dropout);
  const int64_t start = int64_t{row.index} * params.rows.pitch;
  float *weights = params.weights + start, *slopes = params.slopes + start;
  const float* grads = params.grads + row.index * call.forward.size.keys;
  const float peak = row.score(params.products, weights, reducer);
  Sums<2> sums = {};
  row.for_keys([&](int key) {
    const float term = expf(weights[key] - peak);
    // The slope's place holds the share until then, which saves drawing it again.
    slopes[key] = row.share(key);
    sums.values[0] += term, sums.values[1] += term * __fmul_rn(grads[key], slopes[key]);
  });
  sums = reducer.within_part(sums);
  const float total = sums.values[0] + expf(row.sink() - peak);
  float delta = normalised(sums.values[1], total);
  if (row.exists && call.lse_grad) delta -= call.lse_grad[row.index];
  if (row.leads() && call.deltas) call.deltas[row.index] = delta;
  const Slopes<true> cap(call.forward.scoring);
  row.for_keys([&](int key) {
    const float score = weights[key], share = slopes[key];
    const float weight = normalised(expf(score - peak), total);
    weights[key] = weight * share;
    slopes[key] = weight * cap.through_cap(score) * (__fmul_rn(grads[key], share) - delta);
  });
}

template <auto kKernel, class Params>
void launch_over_rows(const Context& context, const Params& params, const AttentionCall& call) {
  const AttentionSize& size = call.size;
  const int threads = params.rows.threads;
  const RowTiling tiling{.rows = int64_t{size.batch} * size.heads * size.queries,
                         .threads = threads,
                         .block_threads = std::max(threads, kLeastThreads)};
  launch<kKernel>(context, {tiling.teams(), tiling.block_threads}, params, tiling, Dropout(call));
}

}  // namespace

void stored_weights(const Context& context, const StoredWeightsParams& params) {
  launch_over_rows<stored_weights_kernel>(context, params, params.call);
}

void stored_slopes(const Context& context, const StoredSlopesParams& params) {
  launch_over_rows<stored_slopes_kernel>(context, params, params.call.forward);
}

}  // namespace hpc::attention::wide
