// A part is what some of a key head's keys give a tile of rows. Warps merge theirs through shared
// memory and blocks through global memory, always in the order of the keys, so results repeat.
#pragma once

#include "attention/decode/shares.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::decode {

// A part's row is its sums of weighted values, and then a `RowTotal`.
template <int kDepth>
constexpr int kPartPitch = kDepth + 8;

// Four columns of a row.
struct Merged {
  float4 sums{};
  float peak = -INFINITY, total = 0.0f;

  // `row_of(part)` points to this row. All loads of kTogether parts are in flight at once.
  template <int kDepth, int kTogether, class RowOf>
  __device__ __forceinline__ void add(int parts, int column, RowOf row_of) {
#pragma unroll 1
    for (int first = 0; first < parts; first += kTogether) {
      float4 quads[kTogether];
      float2 totals[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const float* row = row_of(min(first + i, parts - 1));
        totals[i] = *reinterpret_cast<const float2*>(row + kDepth);
        quads[i] = *reinterpret_cast<const float4*>(row + column);
      }
      float top = peak;
#pragma unroll
      for (int i = 0; i < kTogether; ++i) top = fmaxf(top, totals[i].x);
      raise_peak(top);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const float weight = first + i < parts ? relative(totals[i].x) : 0.0f;
        if (first + i < parts) {
          total = fmaf(weight, totals[i].y, total);
          sums = {fmaf(weight, quads[i].x, sums.x), fmaf(weight, quads[i].y, sums.y),
                  fmaf(weight, quads[i].z, sums.z), fmaf(weight, quads[i].w, sums.w)};
        }
      }
    }
  }

  __device__ __forceinline__ void join(const Merged& other) {
    const float weight = relative(other.peak);
    total = fmaf(weight, other.total, total);
    sums = {fmaf(weight, other.sums.x, sums.x), fmaf(weight, other.sums.y, sums.y),
            fmaf(weight, other.sums.z, sums.z), fmaf(weight, other.sums.w, sums.w)};
  }

  template <int kDepth>
  __device__ __forceinline__ void store_part(float* row, int column) const {
    *reinterpret_cast<float4*>(row + column) = sums;
    if (column == 0) *reinterpret_cast<float2*>(row + kDepth) = {peak, total};
  }

  template <class T>
  __device__ __forceinline__ void store_result(const DecodeCall& call, int batch, int head,
                                               int query, int column) {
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

// The parts of one tile of rows in global memory. A hand has an open part, of a key head that goes
// on past its share, and a closing part, of one that earlier hands began. It merges the latter
// after all its other work. Thus a block waits only for blocks that started before it.
template <int kDepth>
class BlockParts {
 public:
  __device__ __forceinline__ BlockParts(const Job& job, const RowTile& tile, int index)
      : token_(job.workspace.token), hands_(job.shape.hands) {
    const int most_rows = min(job.group * job.call.size.queries, kTileRows);
    part_floats_ = most_rows * kPartPitch<kDepth>;
    flags_ = job.workspace.words + 2 * index * hands_;
    parts_ = reinterpret_cast<float*>(job.workspace.words + 2 * gridDim.x) +
             int64_t{2 * index * hands_} * part_floats_;
  }

  __device__ __forceinline__ float* row(int hand, bool is_closing, int row) const {
    return parts_ + ((2 * hand + is_closing) * part_floats_ + row * kPartPitch<kDepth>);
  }

  // After a barrier that follows the open part's stores.
  __device__ __forceinline__ void publish(int hand) const {
    if (threadIdx.x != blockDim.x - 1) return;
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flags_ + hand), "l"(token_)
                 : "memory");
  }

  // For the whole block.
  __device__ __forceinline__ void await(Range hands) const {
    for (int hand = hands.begin + threadIdx.x; hand < hands.end; hand += blockDim.x) {
      int64_t seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                     : "=l"(seen)
                     : "l"(flags_ + hand)
                     : "memory");
      } while (seen != token_);
      flags_[hand] = 0;
    }
    __syncthreads();
  }

 private:
  int64_t token_;
  int hands_, part_floats_;
  int64_t* flags_;
  float* parts_;
};

// Three values and a stamp, which are stored and loaded as one.
struct Letter {
  float x, y, z;
  uint32_t stamp;

  __device__ __forceinline__ void store(void* address) const {
    const auto halves = bits_as<ulonglong2>(*this);
    asm volatile("{ .reg .b128 all; mov.b128 all, {%1, %2}; st.relaxed.gpu.global.b128 [%0], all; }"
                 ::"l"(address), "l"(halves.x), "l"(halves.y) : "memory");
  }

  static __device__ __forceinline__ Letter load(const void* address) {
    ulonglong2 halves;
    asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all; }"
                 : "=l"(halves.x), "=l"(halves.y) : "l"(address) : "memory");
    return bits_as<Letter>(halves);
  }
};

template <int kDepth>
class Mail {
  static constexpr int kQuads = kDepth / 4;

 public:
  __device__ __forceinline__ Mail(const Job& job, const RowTile& tile, int index)
      : stamps_(bits_as<uint2>(job.workspace.token)),
        part_letters_(min(job.group * job.call.size.queries, kTileRows) * 2 * kQuads),
        boxes_(reinterpret_cast<uint4*>(job.workspace.words) +
               int64_t{2 * index * job.shape.hands} * part_letters_) {}

  __device__ __forceinline__ void send(const Merged& part, int hand, bool is_closing, int row,
                                       int column) const {
    uint4* target = box(hand, is_closing, row, column);
    Letter{part.sums.x, part.sums.y, part.sums.z, stamps_.x}.store(target);
    Letter{part.sums.w, part.peak, part.total, stamps_.y}.store(target + kQuads);
  }

  template <int kTogether>
  __device__ __forceinline__ Merged gather(int opener, int closer, int row, int column) const {
    Merged merged;
#pragma unroll 1
    for (int first = opener; first <= closer; first += kTogether) {
      Letter fronts[kTogether], backs[kTogether];
      for (uint32_t missing = 1; missing;) {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const uint4* source = box(first + i, first + i == closer, row, column);
          fronts[i] = {0, 0, 0, stamps_.x}, backs[i] = {0, -INFINITY, 0, stamps_.y};
          if (first + i <= closer) fronts[i] = Letter::load(source), backs[i] = Letter::load(source + kQuads);
        }
        missing = 0;
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          missing |= (fronts[i].stamp ^ stamps_.x) | (backs[i].stamp ^ stamps_.y);
        }
      }
      float top = merged.peak;
#pragma unroll
      for (const Letter& back : backs) top = fmaxf(top, back.y);
      merged.raise_peak(top);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        merged.join({{fronts[i].x, fronts[i].y, fronts[i].z, backs[i].x}, backs[i].y, backs[i].z});
        uint4* source = box(first + i, first + i == closer, row, column);
        sm80::store_if(first + i <= closer, source, uint4{});
        sm80::store_if(first + i <= closer, source + kQuads, uint4{});
      }
    }
    return merged;
  }

 private:
  __device__ __forceinline__ uint4* box(int hand, bool is_closing, int row, int column) const {
    return boxes_ + ((2 * hand + is_closing) * part_letters_ + row * 2 * kQuads + column / 4);
  }

  uint2 stamps_;
  int part_letters_;
  uint4* boxes_;
};

}  // namespace hpc::attention::decode
