// The input gradient of a pointwise convolution, by a spare warpgroup of the weight gradient's
// kernel. Its stages already hold the incoming gradient, which is thereby read only once.
#pragma once

#include "conv/implicit/sm90/arithmetic.cuh"
#include "tile/output.cuh"
#include "tile/sm90/held_sum.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::sm90::conv {

struct PassBackArguments {
  CUtensorMap filters;
  void* out;  // Dense [pixels, channels], or null.
  int pixels, channels;
  int depth;  // The incoming gradient's squares.
};

struct PassBackShared {
  StagedPiece pieces[kTeamWarps];
  uint64_t has_filters;
};

template <Method kMethod>
class PassBack {
  using T = Result<kMethod>;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  // For one thread, before the block's first barrier.
  static __device__ __forceinline__ void prepare(PassBackShared& shared) {
    Barrier::init(&shared.has_filters, 1);
    cutlass::arch::fence_barrier_init();
  }

  // Loads the filters of so many squares of channels, which stay.
  __device__ PassBack(const PassBackArguments& arguments, PassBackShared& shared, char* filters,
                      int warp, int channel, int squares)
      : arguments_(arguments),
        piece_(shared.pieces[warp]),
        filters_(TileAddress::of(filters)),
        warp_(warp),
        channel_(channel),
        squares_(squares) {
    const int depth = arguments.depth;
    if (warp == 0 && cute::elect_one_sync()) {
      Barrier::arrive_and_expect_tx(&shared.has_filters, squares * depth * kSquareBytes);
#pragma unroll 1
      for (int i = 0; i < squares * depth; ++i) {
        cute::SM90_TMA_LOAD_5D::copy(&arguments.filters, &shared.has_filters,
                                     static_cast<uint64_t>(CacheHint::EVICT_NORMAL),
                                     filters + i * kSquareBytes, channel + i / depth * kSquareSide,
                                     i % depth * kSquareSide, 0, 0, 0);
      }
    }
    __syncwarp();
    Barrier::wait(&shared.has_filters, 0);
  }

  // Takes the ring's next stage, in which `grad` has 64 pixels.
  __device__ __forceinline__ void step(Pipeline& ring, TileAddress grad, int pixel) const {
    ring.await_full();
    ring.advance();
#pragma unroll 1
    for (int square = 0; square < squares_; ++square) {
      float sums[kSquareSide / 2] = {};
#pragma unroll 1
      for (int i = 0; i < arguments_.depth; ++i) {
        multiply_line<kMethod, true, false, kSlices>(
            grad.offset(kSquareBytes, i),
            filters_.offset(kSquareBytes, square * arguments_.depth + i), true, sums);
      }
      await_products(sums);
      ring.release_previous(square + 1 == squares_);
      store(sums, pixel + warp_ * kWarpRows, channel_ + square * kSquareSide);
    }
  }

 private:
  __device__ __forceinline__ void store(const float (&sums)[kSquareSide / 2], int first_pixel,
                                        int first_channel) const {
    HeldSum<kSquareSide> held;
#pragma unroll
    for (int i = 0; i < kSquareSide / 4; ++i) {
      held.pair(i / 2, i % 2) = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
    }
    const int lane = threadIdx.x % kWarpSize, channel = first_channel + lane % 8 * kPackSize<T>;
#pragma unroll
    for (int piece = 0; piece < held.kPieces; ++piece) {
      __syncwarp();
      held.stage(piece, piece_);
      __syncwarp();
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const int pixel = first_pixel + piece * kPieceRows + index * kPackRowStep + lane / 8;
        store_if(pixel < arguments_.pixels & channel < arguments_.channels,
                 static_cast<T*>(arguments_.out) + int64_t{pixel} * arguments_.channels + channel,
                 piece_.own_pack<T>(index));
      }
    }
  }

  const PassBackArguments& arguments_;
  StagedPiece& piece_;
  const TileAddress filters_;
  const int warp_, channel_, squares_;
};

}  // namespace hpc::sm90::conv
