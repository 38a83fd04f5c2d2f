// Adds up a sum that several blocks have split along K. The warp with the first part waits for the
// others and adds them in order, so results repeat. Those others never wait.
#pragma once

#include <random>

#include "device/pack.cuh"

namespace hpc {

// A slab is one warp's part, laid out as its registers hold it, and has a flag. The workspace is
// never cleared: a flag is raised when it holds a random 64-bit token, and its reader lowers it.
class SplitSums {
 public:
  static constexpr int kMaxParts = kWarpSize;

  // The workspace has `slab_floats` for each slab, and then two more for each.
  SplitSums(float* workspace, int slabs, int slab_floats)
      : slabs_(reinterpret_cast<float4*>(workspace)),
        flags_(reinterpret_cast<uint64_t*>(workspace + int64_t{slabs} * slab_floats)),
        token_(process_token()) {}

  template <int kValues>
  __device__ __forceinline__ void publish(const float (&values)[kValues], int slab) const {
    float4* quads = own_quads<kValues>(slab);
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      __stcg(quads + i / 4 * kWarpSize, {values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
    __syncwarp();
    if (lane() == 0) {
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flags_ + slab), "l"(token_)
                   : "memory");
    }
  }

  template <int kValues>
  __device__ __forceinline__ void gather(float (&values)[kValues], int first_slab, int stride,
                                         int parts) const {
    // The whole warp loops together, or the compiler would serialise the products that follow.
    uint64_t* flag = flags_ + first_slab + min(lane(), parts - 1) * stride;
    uint64_t seen;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    } while (__any_sync(kFullWarp, seen != token_));
    __syncwarp();
    if (lane() < parts) *flag = 0;
    // Small slabs are loaded several at a time.
    constexpr int kTogether = kValues <= 32 ? 2 : 1;
#pragma unroll kTogether
    for (int part = 0; part < parts; ++part) {
      const float4* quads = own_quads<kValues>(first_slab + part * stride);
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float4 quad = __ldcg(quads + i / 4 * kWarpSize);
        values[i] += quad.x;
        values[i + 1] += quad.y;
        values[i + 2] += quad.z;
        values[i + 3] += quad.w;
      }
    }
  }

 private:
  static uint64_t process_token() {
    static const uint64_t token = [] {
      std::random_device device;
      return std::uniform_int_distribution<uint64_t>(1)(device);
    }();
    return token;
  }

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  template <int kValues>
  __device__ __forceinline__ float4* own_quads(int slab) const {
    return slabs_ + slab * (kValues / 4 * kWarpSize) + lane();
  }

  float4* slabs_;
  uint64_t* flags_;
  uint64_t token_;
};

}  // namespace hpc
