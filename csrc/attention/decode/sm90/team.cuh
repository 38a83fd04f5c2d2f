// The hands of one key head can be a cluster, and pass their parts through shared
// memory. Each owns a slice of the result, and outlives what is sent to it.
#pragma once

#include <cuda/ptx>

#include "attention/decode/parts.cuh"

namespace hpc::attention::decode {

template <class T, int kDepth>
class Team {
  struct Inbox {
    uint64_t arrived;
    Quad quads[];  // [sender, quad of the slice]
  };

 public:
  static constexpr int inbox_bytes(int size, int rows) {
    return sizeof(Inbox) + (rows * kDepth / 4 + size) * sizeof(Quad);
  }

  __device__ __forceinline__ Team(const Job& job, const RowTile& tile, char* memory)
      : job_(job), tile_(tile), inbox_(reinterpret_cast<Inbox*>(memory)) {}

  __device__ __forceinline__ int rank() const {
    return blockIdx.x - blockIdx.x / job_.by_team * size();
  }

  // For the whole block.
  __device__ __forceinline__ void open() const {
    namespace ptx = cuda::ptx;
    if (threadIdx.x == 0) {
      const Range own = slice();
      ptx::mbarrier_init(&inbox_->arrived, 1);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     &inbox_->arrived,
                                     size() * max(own.end - own.begin, 0) * 6 * sizeof(float));
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncwarp();
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  }

  // Once, before the first `send`.
  static __device__ __forceinline__ void await_members() { cuda::ptx::barrier_cluster_wait(); }

  __device__ __forceinline__ void send(const Quad& quad, int index) const {
    const int owner = thread_quotient(index, length());
    Inbox* inbox = static_cast<Inbox*>(__cluster_map_shared_rank(inbox_, owner));
    auto* target = reinterpret_cast<uint32_t*>(inbox->quads + (rank() - owner) * length() + index);
    const auto bits = [](float value) { return __float_as_uint(value); };
    const float4& sums = quad.sums;
    const uint32_t front[] = {bits(sums.x), bits(sums.y), bits(sums.z), bits(sums.w)};
    const uint32_t back[] = {bits(quad.peak), bits(quad.total)};
    cuda::ptx::st_async(target, front, &inbox->arrived);
    cuda::ptx::st_async(target + 4, back, &inbox->arrived);
  }

  __device__ __forceinline__ void merge(const Place& place) const {
    namespace ptx = cuda::ptx;
    const Range own = slice();
    const int pitch = length();
    const auto receive = [&](Quad(&quads)[kTogether], Range hands, int stride, int index) {
      while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &inbox_->arrived,
                                            0)) {
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int sender = hands.begin + i * stride;
        if (sender < hands.end) quads[i] = inbox_->quads[sender * pitch + index - own.begin];
      }
    };
    merge_parts<T, kDepth>(tile_, place, {0, size()}, own, receive);
  }

 private:
  __device__ __forceinline__ int size() const { return job_.shape.team; }
  __device__ __forceinline__ int quads() const { return tile_.rows * kDepth / 4; }
  __device__ __forceinline__ int length() const { return (quads() - 1) / job_.by_team + 1; }
  __device__ __forceinline__ Range slice() const {
    return {rank() * length(), min((rank() + 1) * length(), quads())};
  }

  const Job& job_;
  const RowTile& tile_;
  Inbox* inbox_;
};

}  // namespace hpc::attention::decode
