// Passes parts between blocks. Data and its proof of arrival travel together, which spares a fence
// and a trip to L2. A block waits only for blocks of lower numbers, which have started before it.
#pragma once

#include "attention/decode/parts.cuh"

namespace hpc::attention::decode {

// Stored and loaded as one.
struct Letter {
  float x, y, z;
  uint32_t stamp;

  __device__ __forceinline__ void store(uint4* address) const {
    const auto halves = bits_as<ulonglong2>(*this);
    asm volatile(
        "{ .reg .b128 all; mov.b128 all, {%1, %2}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(
            address),
        "l"(halves.x), "l"(halves.y)
        : "memory");
  }

  static __device__ __forceinline__ Letter load(const uint4* address) {
    ulonglong2 halves;
    asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all; }"
                 : "=l"(halves.x), "=l"(halves.y)
                 : "l"(address)
                 : "memory");
    return bits_as<Letter>(halves);
  }
};

// The parts of one tile of rows. A hand may send an open part, of a key head that goes on past its
// share, and a closing part, of one that earlier hands began. A quad is two letters, each stamped
// with half of the token.
template <class T, int kDepth>
class Mail {
  static constexpr unsigned kRowQuads = kDepth / 4;

 public:
  __device__ __forceinline__ Mail(const Job& job, int tile_index)
      : stamps_(bits_as<uint2>(job.workspace.token)),
        part_quads_(min(job.group * job.call.size.queries, kTileRows) * kRowQuads),
        boxes_(static_cast<uint4*>(job.workspace.parts) +
               int64_t{4 * tile_index * job.shape.hands} * part_quads_) {}

  __device__ __forceinline__ void send(const Quad& quad, int hand, bool is_closing,
                                       int index) const {
    uint4* target = box(hand, is_closing, index);
    Letter{quad.sums.x, quad.sums.y, quad.sums.z, stamps_.x}.store(target);
    Letter{quad.sums.w, quad.peak, quad.total, stamps_.y}.store(target + 1);
  }

  // For the whole block. Waits for one quad of an open part, with little traffic.
  __device__ __forceinline__ void await(int hand, int index) const {
    if (threadIdx.x == 0) {
      while (Letter::load(box(hand, false, index)).stamp != stamps_.x) continue;
    }
    __syncthreads();
  }

  // For the whole block. Stores these quads of the result of a key head that `hands` have shared.
  __device__ __forceinline__ void merge(const RowTile& tile, const Place& place, Range hands,
                                        Range quads) const {
    merge_parts<T, kDepth>(tile, place, hands, quads, [&](auto&... each) { receive(each...); });
  }

 private:
  __device__ __forceinline__ uint4* box(int hand, bool is_closing, int index) const {
    return boxes_ + 2 * ((2 * hand + is_closing) * part_quads_ + index);
  }

  // Takes the quads of up to kTogether hands, and erases them.
  __device__ __forceinline__ void receive(Quad (&quads)[kTogether], Range hands, int stride,
                                          int index) const {
    Letter fronts[kTogether], backs[kTogether];
    uint4* sources[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int hand = hands.begin + i * stride;
      sources[i] = box(hand, hand + 1 == hands.end, index);
      fronts[i] = {0.0f, 0.0f, 0.0f, stamps_.x}, backs[i] = {0.0f, -INFINITY, 0.0f, stamps_.y};
    }
    for (uint32_t missing = 1; missing;) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (hands.begin + i * stride >= hands.end) continue;
        fronts[i] = Letter::load(sources[i]), backs[i] = Letter::load(sources[i] + 1);
      }
      missing = 0;
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        missing |= (fronts[i].stamp ^ stamps_.x) | (backs[i].stamp ^ stamps_.y);
      }
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      quads[i] = {{fronts[i].x, fronts[i].y, fronts[i].z, backs[i].x}, backs[i].y, backs[i].z};
      sm80::store_if(hands.begin + i * stride < hands.end, sources[i], uint4{});
      sm80::store_if(hands.begin + i * stride < hands.end, sources[i] + 1, uint4{});
    }
  }

  uint2 stamps_;
  int part_quads_;
  uint4* boxes_;
};

}  // namespace hpc::attention::decode
