// Keeps a warp supplied with scales and zero points, ahead of their use.
#pragma once

#include "quant/weights/sm90/rings.cuh"
#include "quant/weights/terms.cuh"

namespace hpc::quant::weights {

// For both rows of a lane, as the decoder takes them.
struct ReadyTerms {
  uint32_t scales[2], zeros;
};

// Four lanes share their rows, so each loads a quarter of a batch: the terms of four units, or of
// one unit's runs if they are fine. kBatches are on their way while as many are in use.
template <int kBatches>
class TermStream {
  static_assert(kBatches <= 2);

 public:
  __device__ __forceinline__ TermStream(const TermTable& table, const Course& course, int turn,
                                        int upper, bool is_fine)
      : table_(&table), course_(course), turn_(turn), rows_(table.rows(upper)), is_fine_(is_fine) {}

  // A sector holds eight scales.
  __device__ __forceinline__ void prefetch() const {
    table_->prefetch(rows_, course_.depth(0, turn_) + seat() * 8 * kUnitDepth);
  }

  __device__ __forceinline__ void request(int unit, int middle) {
#pragma unroll
    for (int i = 0; i < kBatches; ++i) {
      const int own_unit = unit + (is_fine_ ? i : 4 * i + seat());
      const unsigned k = course_.depth(own_unit, turn_) + (is_fine_ ? seat() * kRunDepth : 0);
      requested_[i] = table_->load(rows_, k, middle);
    }
  }

  template <bool kScalesSums, class Decoder>
  __device__ __forceinline__ void begin_unit(int unit) {
    if (kBatches == 2 && (unit & (period() - 1)) == period() / 2) ready_[0] = ready_[kBatches - 1];
    if (unit & (period() - 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * kBatches; ++i) {
      const Terms& terms = requested_[i / 2];
      const float scale = terms.scales[i % 2];
      ready_[i / 2].scales[i % 2] = kScalesSums ? __float_as_uint(scale) : Decoder::scale(scale);
      ready_[i / 2].zeros = Decoder::zeros(terms.zeros[0], terms.zeros[1]);
    }
  }

  // Apart from `begin_unit`, or ptxas loads to spare registers, and waits there to copy from them.
  __device__ __forceinline__ void look_ahead(int unit, int middle) {
    if ((unit & (period() - 1)) == 0) request(unit + period(), middle);
  }

  __device__ __forceinline__ ReadyTerms of(int unit, int run) const {
    const auto get = [&](uint32_t word) {
      return __shfl_sync(kFullWarp, word, is_fine_ ? run : unit, 4);
    };
    const ReadyTerms& own = ready_[0];
    return {.scales = {get(own.scales[0]), get(own.scales[1])}, .zeros = get(own.zeros)};
  }

 private:
  static __device__ __forceinline__ int seat() { return threadIdx.x % 4; }
  __device__ __forceinline__ int period() const { return is_fine_ ? kBatches : 4 * kBatches; }

  const TermTable* table_;
  Course course_;
  int turn_;
  TermRows rows_;
  bool is_fine_;
  Terms requested_[kBatches];
  ReadyTerms ready_[kBatches];
};

}  // namespace hpc::quant::weights
