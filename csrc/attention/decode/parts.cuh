// A part is what some of a key head's keys give a tile of rows. Warps merge theirs through shared
// memory and blocks through global memory, always in the same order, so results repeat.
#pragma once

#include "attention/decode/shares.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::decode {

// A row of a warp's part is its sums of weighted values, and then a `RowTotal`.
template <int kDepth>
constexpr int kPartPitch = kDepth + 8;

// The parts that a thread merges at a time.
constexpr int kTogether = 4;

// Four columns of a row of a part.
struct Quad {
  float4 sums{};
  float peak = -INFINITY, total = 0.0f;

  template <int kDepth>
  static __device__ __forceinline__ Quad load(const float* row, int column) {
    const float2 statistics = *reinterpret_cast<const float2*>(row + kDepth);
    return {*reinterpret_cast<const float4*>(row + column), statistics.x, statistics.y};
  }

  template <int kCount>
  __device__ __forceinline__ void add(const Quad (&others)[kCount]) {
    float top = peak;
#pragma unroll
    for (const Quad& other : others) top = fmaxf(top, other.peak);
    raise_peak(top);
#pragma unroll
    for (const Quad& other : others) {
      const float weight = relative(other.peak);
      total = fmaf(weight, other.total, total);
      sums = {fmaf(weight, other.sums.x, sums.x), fmaf(weight, other.sums.y, sums.y),
              fmaf(weight, other.sums.z, sums.z), fmaf(weight, other.sums.w, sums.w)};
    }
  }

  // For the whole warp, in groups of a power of two of lanes.
  __device__ __forceinline__ void add_across(int lanes) {
    float top = peak;
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, step));
    }
    raise_peak(top);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      const auto both = [&](float own) { return own + __shfl_xor_sync(kFullWarp, own, step); };
      sums = {both(sums.x), both(sums.y), both(sums.z), both(sums.w)};
      total = both(total);
    }
  }

  template <class T>
  __device__ __forceinline__ void store_result(const RowTile& tile, const Place& place, int row,
                                               int column) {
    const DecodeCall& call = tile.job.call;
    if (column >= call.size.value_depth) return;
    const int batch = place.batch, head = tile.head(place.head, row), query = tile.query(row);
    if (call.scoring.sinks) {
      const float sink = call.scoring.sinks[head];
      raise_peak(fmaxf(peak, sink));
      total += relative(sink);
    }
    const float factor = total == 0.0f ? 0.0f : fast_reciprocal(total);
    const float values[] = {sums.x, sums.y, sums.z, sums.w};
    Pack<T, 4>::from([&](int i) {
      return values[i] * factor;
    }).store(call.out.row<T>(batch, head, query) + column);
    if (column == 0) {
      const int64_t index = Sequence::whole(call.size, batch).statistic(call.size, head, query);
      call.lse[index] = peak + (sizeof(T) == 4 ? logf(total) : __logf(total));
    }
  }

 private:
  __device__ __forceinline__ float relative(float score) const {
    return score == -INFINITY ? 0.0f : fast_exp2((score - peak) * kLog2E);
  }

  __device__ __forceinline__ void raise_peak(float top) {
    const float before = peak;
    peak = top;
    const float factor = relative(before);
    total *= factor;
    sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }
};

// For all warps that attend. Stores these quads of the result of a key head that `hands` have
// shared. `receive(quads, hands, stride, index)` gets one quad from each of up to kTogether of
// them.
template <class T, int kDepth, class Receive>
__device__ __forceinline__ void merge_parts(const RowTile& tile, const Place& place, Range hands,
                                            Range quads, Receive receive) {
  constexpr unsigned kRowQuads = kDepth / 4;
  const int threads = tile.job.threads();
  // Threads that are left over share a quad's parts.
  int shift = 0;
  while (shift < 5 && (quads.end - quads.begin) << (shift + 1) <= threads &&
         kTogether << shift < hands.end - hands.begin) {
    ++shift;
  }
  const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (int first = quads.begin; first < quads.end; first += threads >> shift) {
    const unsigned index = first + (threadIdx.x >> shift);
    Quad merged;
#pragma unroll 1
    for (int hand = hands.begin + lane; hand < hands.end && index < quads.end;
         hand += kTogether * lanes) {
      Quad received[kTogether];
      const Range senders{hand, hands.end};
      receive(received, senders, lanes, index);
      merged.add(received);
    }
    merged.add_across(lanes);
    if (lane == 0 && index < quads.end) {
      merged.store_result<T>(tile, place, index / kRowQuads, index % kRowQuads * 4);
    }
  }
}

__device__ __forceinline__ RunningSoftmax empty_softmax() {
  float nothing[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  RunningSoftmax softmax;
  softmax.weigh<true>(nothing, kLog2E);
  return softmax;
}

template <int kDepth>
__device__ __forceinline__ void store_warp_part(float* part, const float (&sums)[kDepth / 2],
                                                const RunningSoftmax& softmax, int rows) {
  const RowTotal totals[] = {softmax.finish(0), softmax.finish(1)};
  const auto store = [&]<int kHalf>() {
    if (lane_row() + 8 * kHalf >= rows) return;
    float* row = part + (lane_row() + 8 * kHalf) * kPartPitch<kDepth>;
    const auto [peak, total] = totals[kHalf];
    *reinterpret_cast<float2*>(row + kDepth) = {total == 0.0f ? -INFINITY : peak, total};
#pragma unroll
    for (int i = 2 * kHalf; i < kDepth / 2; i += 4) {
      *reinterpret_cast<float2*>(row + lane_column() + column_of(i)) = {sums[i], sums[i + 1]};
    }
  };
  store.template operator()<0>();
  store.template operator()<1>();
}

template <int kDepth>
__device__ __forceinline__ Quad merge_warps(const char* parts, int warps, int part_bytes, int index,
                                            int column) {
  const char* row = parts + index * kPartPitch<kDepth> * sizeof(float);
  Quad merged;
#pragma unroll 1
  for (int first = 0; first < warps; first += kTogether) {
    Quad quads[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i, row += part_bytes) {
      if (first + i < warps)
        quads[i] = Quad::load<kDepth>(reinterpret_cast<const float*>(row), column);
    }
    merged.add(quads);
  }
  return merged;
}

}  // namespace hpc::attention::decode
