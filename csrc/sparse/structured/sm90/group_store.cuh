// Transposes and stores a warpgroup's sums, in pieces of a slab and a few tokens, through buffers
// in shared memory. 16-bit results without a residual are held in registers, and drained through
// the copy engine. The rest is read back in fp32 and finished by the threads.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "sparse/structured/sm90/stages.cuh"

namespace hpc::sparse24 {

constexpr int kBufferBytes = 4096, kCopiedTokens = kBufferBytes / kBoxBytes;

// Must be part of a __grid_constant__ parameter.
struct Destination {
  CUtensorMap map;
  int buffers;  // For each warpgroup: 2, 4 or 6.
  bool is_copied;

  Destination(const Product& product, int buffers) : map{}, buffers(buffers) {
    const auto [batch, m, n, _] = product.size;
    is_copied = product.out_type <= Type::kFp16 && !product.residual && n % 8 == 0;
    if (!is_copied) return;
    map = tensor_map({product.out, {n, int64_t{m} * n, true}}, 2, batch, m, n, kCopiedTokens);
  }
};

// The first element of a slab's sums.
struct Corner {
  int batch, token, channel;
};

// Calls body(piece) with a constant. Given a comparison with `piece`, the compiler would index the
// registers, in local memory.
template <int kPieces, class Body>
__device__ __forceinline__ void with_piece(int piece, Body body) {
  unsigned chosen = 1 << piece;
  asm("" : "+r"(chosen));
#pragma unroll
  for (int each = 0; each < kPieces; ++each) {
    if (chosen >> each & 1) body(each);
  }
}

template <int kSlabs, int kTokens>
class GroupStore {
  static constexpr int kValues = kTokens / 2, kAll = kSlabs * kValues;
  static constexpr int kSlabPieces = kTokens / kCopiedTokens, kPieces = kSlabs * kSlabPieces;

 public:
  using Held = uint32_t[kAll / 2];

  __device__ __forceinline__ GroupStore(const Product& product, const Destination& destination,
                                        char* buffers, int warp)
      : product_(product),
        destination_(destination),
        buffers_(buffers + warp / kGroupWarps * destination.buffers * kBufferBytes),
        warp_(warp) {}

  // Asks the caches for what `take` will read.
  __device__ __forceinline__ void prefetch(const Corner& corner) const {
    const int index = threadIdx.x % kGroupThreads, n = product_.size.n;
    const auto ask = [&](const Term& term) {
      const int64_t at = corner.batch * term.batch_stride + (corner.channel + index) * term.stride;
      if (term.data && corner.channel + index < n) {
        prefetch_line(static_cast<const char*>(term.data) + at * bytes_of(term.type));
      }
    };
    ask(product_.alpha);
    ask(product_.bias);
    if (!product_.residual) return;
    const int bytes = bytes_of(product_.out_type),
              width = min(kSlabs * kSlabRows, n - corner.channel);
#pragma unroll 1
    for (int line = index; line < min(kTokens, product_.size.m - corner.token);
         line += kGroupThreads) {
      const char* first = residual_at(corner.batch, corner.token + line, corner.channel);
#pragma unroll 1
      for (int at = 0; at < width * bytes; at += 64) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
      }
    }
  }

  // Nothing may be held.
  template <class Sum>
  __device__ __forceinline__ void take(const Sum (&sums)[kSlabs][kValues], Held& held,
                                       const Corner& corner) {
    // Read anew, or the compiler would keep all that follows from it through the main loop.
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane_));
    corner_ = corner;
    float alpha[2 * kSlabs], bias[2 * kSlabs];
    const auto channel = [&](int i) {
      return corner.channel + i / 2 * kSlabRows + own_channel(i % 2);
    };
    load_term(alpha, product_.alpha, corner.batch, product_.size.n, channel);
    load_term(bias, product_.bias, corner.batch, product_.size.n, channel);
    // Volatile, or all values would be worked out ahead of the branches, beside the sums.
    const auto value = [&](int i) {
      const int row = i / kValues * 2 + i / 2 % 2;
      Sum sum = sums[i / kValues][i % kValues];
      cute::warpgroup_fence_operand(sum);
      return fmaf(as_float(sum), alpha[row], bias[row]);
    };
    if (!destination_.is_copied) {
      store_floats(value);
#pragma unroll
      for (uint32_t& pair : held) pair = 0;
      return;
    }
    const bool is_bf16 = product_.out_type == Type::kBf16;
    sm90::with_flags(
        is_bf16, product_.activation == Activation::kRelu, [&]<bool kBf16, bool kRelu>() {
          const auto result = [&](int i) {
            return kRelu ? bounded_relu(product_, value(i)) : value(i);
          };
#pragma unroll
          for (int i = 0; i < kAll; i += 2) {
            held[i / 2] =
                pack_pair<std::conditional_t<kBf16, bf16, fp16>>(result(i), result(i + 1));
          }
        });
    piece_ = 0;
  }

  __device__ __forceinline__ bool is_holding() const { return piece_ < kPieces; }

  // Stores the next piece of what is held.
  __device__ __forceinline__ void drain(const Held& held) {
    char* buffer = next_buffer();
    char* line = buffer + (lane_ / 16 * 8 + lane_ % 8) * kBoxBytes +
                 ((warp_ % kGroupWarps * 2 + lane_ / 8 % 2) ^ lane_ % 8) * 16;
    with_piece<kPieces>(piece_, [&](int piece) {
#pragma unroll
      for (int i = 0; i < kCopiedTokens / 4; i += 4) {
        const uint32_t* pairs = held + piece * (kCopiedTokens / 4) + i;
        cute::SM90_U16x8_STSM_T::copy(
            pairs[0], pairs[1], pairs[2], pairs[3],
            *reinterpret_cast<cute::uint128_t*>(line + 4 * i * kBoxBytes));
      }
    });
    if (product_.activation > Activation::kRelu) activate_own(line);
    copy_out(buffer, {corner_.batch, corner_.token + piece_ % kSlabPieces * kCopiedTokens,
                      corner_.channel + piece_ / kSlabPieces * kSlabRows});
    ++piece_;
  }

  __device__ __forceinline__ void flush(const Held& held) {
#pragma unroll 1
    while (is_holding()) drain(held);
  }

  // Before the block exits.
  __device__ __forceinline__ void close() const { cute::tma_store_wait<0>(); }

 private:
  __device__ __forceinline__ int own_channel(int half) const {
    return warp_ % kGroupWarps * 16 + lane_ / 4 + 8 * half;
  }

  static __device__ __forceinline__ void prefetch_line(const char* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  __device__ __forceinline__ const char* residual_at(int batch, int token, int channel) const {
    const int64_t index = (int64_t{batch} * product_.size.m + token) * product_.size.n + channel;
    return static_cast<const char*>(product_.residual) + index * bytes_of(product_.out_type);
  }

  // The longer activations take the rounded values, a piece at a time, while the next tile runs.
  __device__ __forceinline__ void activate_own(char* line) const {
    const bool is_bf16 = product_.out_type == Type::kBf16;
    __syncwarp();
#pragma unroll 1
    for (int token = 0; token < kCopiedTokens; token += 16) {
      auto& run = *reinterpret_cast<Pack<uint32_t, 4>*>(line + token * kBoxBytes);
      Pack<uint32_t, 4> pairs = run;
      RunValues values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t bits = pairs.words[i];
        const float2 pair = is_bf16 ? unpack_pair<bf16>(bits) : unpack_pair<fp16>(bits);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
      activate_run(product_, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float first = values[2 * i], second = values[2 * i + 1];
        pairs.words[i] = is_bf16 ? pack_pair<bf16>(first, second) : pack_pair<fp16>(first, second);
      }
      run = pairs;
    }
  }

  __device__ __forceinline__ char* next_buffer() {
    turn_ = turn_ + 1 == destination_.buffers ? 0 : turn_ + 1;
    return buffers_ + turn_ * kBufferBytes;
  }

  __device__ __forceinline__ void meet() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_ / kGroupWarps), "n"(kGroupThreads) : "memory");
  }

  // The one barrier says both that this buffer is written and that the next one is free.
  __device__ __forceinline__ void copy_out(const char* buffer, const Corner& corner) const {
    cute::tma_store_fence();
    asm volatile(
        "{ .reg .pred two, four; setp.eq.b32 two, %0, 2; setp.eq.b32 four, %0, 4;\n"
        "@two cp.async.bulk.wait_group.read 0; @four cp.async.bulk.wait_group.read 2;\n"
        "cp.async.bulk.wait_group.read 4; }" ::"r"(destination_.buffers)
        : "memory");
    meet();
    if (warp_ % kGroupWarps == 0 && cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_3D::copy(&destination_.map, buffer, corner.channel, corner.token,
                                    corner.batch);
      cute::tma_store_arrive();
    }
  }

  static __device__ __forceinline__ float* at(char* buffer, unsigned token, unsigned channel) {
    return reinterpret_cast<float*>(buffer) + token * kSlabRows + (channel ^ token / 2 % 4 * 8);
  }

  // A piece has 16 tokens, and a run for each thread.
  template <class Value>
  __device__ __forceinline__ void store_floats(Value value) {
    const int line = warp_ % kGroupWarps * 4 + lane_ / 8, column = lane_ % 8 * kRunLength;
#pragma unroll 1
    for (int piece = 0; piece < 2 * kPieces; ++piece) {
      char* buffer = next_buffer();
      with_piece<2 * kPieces>(piece, [&](int each) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* place = at(buffer, lane_ % 4 * 2, own_channel(i / 2 % 2));
          asm volatile("st.shared.f32 [%0], %1;" ::"r"(
                           cute::cast_smem_ptr_to_uint(place + (i / 4 * 8 + i % 2) * kSlabRows)),
                       "f"(value(8 * each + i))
                       : "memory");
        }
      });
      const int token = corner_.token + piece % (2 * kSlabPieces) * 16 + line;
      const int channel = corner_.channel + piece / (2 * kSlabPieces) * kSlabRows + column;
      if (product_.residual && token + 32 < product_.size.m && channel < product_.size.n) {
        prefetch_line(residual_at(corner_.batch, token + 32, channel));
      }
      meet();
      if (token >= product_.size.m || channel >= product_.size.n) continue;
      auto run = Pack<float, kRunLength>::load(at(buffer, line, column));
      finish_run(product_, corner_.batch, token, channel, run.words);
    }
  }

  const Product& product_;
  const Destination& destination_;
  char* const buffers_;
  const int warp_;
  int turn_ = 0, piece_ = kPieces;
  unsigned lane_ = 0;
  Corner corner_{};
};

}  // namespace hpc::sparse24
