// From a tile's staged sums to the output: the addends, the activation and the stores. A thread
// keeps the same four columns in every pass.
#pragma once

#include "device/activation.cuh"
#include "tile/sm80/inbox.cuh"
#include "tile/sm80/staged_sums.cuh"

namespace hpc::sm80 {

template <class S>
class TileEpilogue {
  using E = typename S::Element;
  static_assert(S::kPassRows % kQuad == 0);

 public:
  __device__ __forceinline__ TileEpilogue(const TileTask& task, const StagedSums<S>& sums)
      : task_(task), sums_(sums) {
    take_quad(threadIdx.x / kLineQuads, threadIdx.x % kLineQuads);
    if constexpr (!S::kIsLarge) {
      compute_now(out_);
      compute_now(rows_left_);
      compute_now(is_whole_);
#pragma unroll
      for (unsigned& column : columns_) compute_now(column);
    }
  }

  // Only a hint, so it may come before await_prior_kernels().
  __device__ __forceinline__ void prefetch_residual() const {
    if (!task_.output.residual.data || !has(kQuad - 1)) return;
#pragma unroll 1
    for (int rows = 0; rows < rows_left_; rows += S::kPassRows) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(residual(rows, kQuad - 1, out_bytes())));
    }
  }

  // Apart from `finish`, so that the loads can be on their way meanwhile.
  __device__ __forceinline__ void load_bias() {
    const Addend& bias = task_.output.bias;
    if (!bias.data) return;
    const int64_t stride = bias.column_stride * out_bytes();
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      const void* value = static_cast<const char*>(bias.data) + columns_[j] * stride;
      if (has(j) && is_fp32()) bias_bits_[j] = *static_cast<const uint32_t*>(value);
      if (has(j) && !is_fp32()) bias_bits_[j] = *static_cast<const uint16_t*>(value);
    }
  }

  // For all threads.
  __device__ __forceinline__ void finish(const Inbox<S>& inbox) {
    if (S::kPassRows > S::kRows && line_ >= S::kRows) return;
    if (inbox.is_used() && !inbox.exchange([&](int pass) { return own_sums(pass); })) return;
    const TileOutput& output = task_.output;
    const bool is_plain = (sizeof(E) == 4 || !output.is_fp32) &
                          (output.activation == Activation::kNone) &
                          (S::kIsLarge || !output.residual.data);
    if (is_plain) {
      store_passes<E, kPassesAtOnce, false>(inbox);
      if (!kDefersEnds || !take_end()) return;
      load_bias();
    }
    with_output_type([&]<class Out>() { store_passes<Out, 1, true>(inbox); });
  }

 private:
  static constexpr int kLineQuads = S::kColumns / kQuad;
  static constexpr int kPassesAtOnce = std::min(S::kPasses, 4);
  // A broken quad would hold up its warp in each of many passes, so they all wait for a last one.
  static constexpr bool kDefersEnds = S::kIsLarge && S::kThreads >= 2 * S::kRows;

  __device__ __forceinline__ void take_quad(int line, int quad) {
    line_ = line;
    quad_ = quad;
    rows_left_ = min(task_.a.rows - task_.row, S::kRows) - line;
    const int first = quad * kQuad - sums_.rotation(line);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) columns_[j] = task_.column + ((first + j) & (S::kColumns - 1));
    is_whole_ = first >= 0 && has(kQuad - 1);
    out_ = static_cast<char*>(task_.output.out) +
           (task_.row + line) * task_.output.stride * out_bytes();
  }

  // Takes a row's first quad, or the one at the output's edge. Returns whether that is broken.
  __device__ __forceinline__ bool take_end() {
    const int line = threadIdx.x % S::kRows, end = threadIdx.x / S::kRows;
    const int at_edge = (task_.b.rows - task_.column - 1 + sums_.rotation(line)) / kQuad;
    if (end > 1 || (end && (at_edge == 0 || at_edge >= kLineQuads))) return false;
    take_quad(line, end ? at_edge : 0);
    rows_left_ = min(rows_left_, 1);
    return !is_whole_;
  }

  __device__ __forceinline__ bool is_fp32() const { return sizeof(E) == 4 || task_.output.is_fp32; }
  __device__ __forceinline__ int out_bytes() const { return is_fp32() ? sizeof(float) : sizeof(E); }

  template <class Body>
  __device__ __forceinline__ void with_output_type(Body body) const {
    if constexpr (sizeof(E) == 2) {
      if (!task_.output.is_fp32) return body.template operator()<E>();
    }
    body.template operator()<float>();
  }

  __device__ __forceinline__ bool has(int j) const { return columns_[j] < task_.b.rows; }

  __device__ __forceinline__ float4 own_sums(int pass) const {
    return sums_.quad(line_ + pass * S::kPassRows, quad_);
  }

  __device__ __forceinline__ float4 received_sums(const Inbox<S>& inbox, int pass) const {
    return StagedSums<S>::template sum_quads<kMaxCluster>(
        [&](int sender) { return sender < inbox.size() ? *inbox.slot(sender, pass) : float4{}; });
  }

  __device__ __forceinline__ const void* residual(int rows, int j, int element_bytes) const {
    const Addend& addend = task_.output.residual;
    const int64_t offset =
        (task_.row + line_ + rows) * addend.row_stride + columns_[j] * addend.column_stride;
    return static_cast<const char*>(addend.data) + offset * element_bytes;
  }

  template <class Out>
  __device__ __forceinline__ float bias(int j) const {
    if constexpr (sizeof(Out) == 2) {
      return unpack_pair<Out>(bias_bits_[j]).x;
    } else {
      return __uint_as_float(bias_bits_[j]);
    }
  }

  template <class Out, int kAtOnce, bool kIsGeneral>
  __device__ __forceinline__ void store_passes(const Inbox<S>& inbox) const {
    using Values = Pack<Out, kQuad>;
    const TileOutput& output = task_.output;
#pragma unroll 1
    for (int first = 0; first < S::kPasses; first += kAtOnce) {
      const auto rows = [&](int i) { return (first + i) * S::kPassRows; };
      if (rows(0) >= rows_left_) break;
      float4 quads[kAtOnce];
      if (inbox.is_used()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) quads[i] = received_sums(inbox, first + i);
      } else {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) quads[i] = own_sums(first + i);
      }
      float totals[kAtOnce][kQuad];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float sums[] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
#pragma unroll
        for (int j = 0; j < kQuad; ++j) totals[i][j] = fmaf(output.alpha, sums[j], bias<Out>(j));
      }
      if ((kIsGeneral || S::kIsLarge) && output.residual.data) {
        Out addends[kAtOnce * kQuad] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce * kQuad; ++i) {
          if (rows(i / kQuad) < rows_left_ && has(i % kQuad)) {
            addends[i] =
                *static_cast<const Out*>(residual(rows(i / kQuad), i % kQuad, sizeof(Out)));
          }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * kQuad; ++i) {
          totals[i / kQuad][i % kQuad] += output.beta * static_cast<float>(addends[i]);
        }
      }
      Values values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = Values::from([&](int j) { return totals[i][j]; });
      if (kIsGeneral && output.activation != Activation::kNone) {
        if (output.kept) {
          store<true>(static_cast<char*>(output.kept) + (out_ - static_cast<char*>(output.out)),
                      rows(0), values);
        }
        // The activation sees rounded sums, as it does after torch's own product.
        with_activation(output.activation, [&]<Activation kKind>() {
          values[0] = Values::from([&](int j) { return activate<kKind, Out>(values[0][j]); });
        });
      }
      store<kIsGeneral || !kDefersEnds>(out_, rows(0), values);
    }
  }

  // Stores the quads of consecutive passes, from `rows` below the thread's first.
  template <bool kBrokenToo, class Out, int kCount>
  __device__ __forceinline__ void store(void* thread_line, int rows,
                                        const Pack<Out, kQuad> (&values)[kCount]) const {
    using Bits = std::conditional_t<sizeof(Out) == 2, uint16_t, uint32_t>;
    using Whole = std::conditional_t<sizeof(Out) == 2, uint2, uint4>;
    Bits* first_line = static_cast<Bits*>(thread_line) + rows * task_.output.stride;
    const auto line = [&](int i) { return first_line + i * S::kPassRows * task_.output.stride; };
    const auto is_inside = [&](int i) { return i == 0 || rows + i * S::kPassRows < rows_left_; };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store_if(is_whole_ && is_inside(i), line(i) + columns_[0], bits_as<Whole>(values[i]));
    }
    if (is_whole_ || !kBrokenToo) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const uint32_t word = bits_as<uint32_t>(values[i].words[j * sizeof(Out) / 4]);
        store_if(is_inside(i) && has(j), line(i) + columns_[j],
                 static_cast<Bits>(word >> (j * sizeof(Out) % 4 * 8)));
      }
    }
  }

  const TileTask& task_;
  const StagedSums<S>& sums_;
  int line_, quad_, rows_left_;
  unsigned columns_[kQuad];
  char* out_;  // The start of the thread's first row.
  uint32_t bias_bits_[kQuad] = {};
  int is_whole_;
};

}  // namespace hpc::sm80
