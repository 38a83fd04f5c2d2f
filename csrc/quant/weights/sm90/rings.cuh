// Both factors' way into shared memory. Each has a ring of its own, because a line of 128 bytes
// reaches two or four times as far along K in the weight. The turns of a block take a line each,
// side by side, and a stage holds what all of them need.
#pragma once

#include "quant/weights/sm90/products.h"
#include "tile/sm90/loader.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::quant::weights {

using sm90::kSquareSide, sm90::Pipeline;

constexpr int kGroupWarps = 4;

// A line of the weight holds 2^line_shift units.
__host__ __device__ constexpr int line_shift(Format format) { return format == Format::kInt4; }

// The units that one turn works through.
struct Course {
  int first_step, steps;  // A step is a line for each turn.
  int turns, shift;

  __device__ __forceinline__ int units() const { return steps << shift; }

  __device__ __forceinline__ Course part(int first, int count) const {
    return {first_step + first, count, turns, shift};
  }

  __device__ __forceinline__ unsigned depth(int unit, int turn) const {
    const int line = (first_step + (unit >> shift)) * turns + turn;
    return ((line << shift) + (unit & shift)) * unsigned{kUnitDepth};
  }
};

// Must be part of a __grid_constant__ parameter. A stage of the tokens is kSquares times 64 deep.
struct Rings {
  sm90::BasicTileSource<1> weight;
  sm90::TileSource x;
  int weight_turn_bytes, weight_stage_bytes, x_turn_bytes, x_stage_bytes;
  int x_offset, bytes;

  Rings(const Product& product, int tile_rows, int tile_tokens, int squares, int turns,
        int weight_stages, int x_stages, int x_sharers = 1)
      : weight({product.weight, {product.shape.weight_stride, 0, true}}, 1, product.shape.size.n,
               row_bytes(product.shape), tile_rows, 1),
        x({product.x, {product.shape.x_stride, 0, true}}, 1, product.shape.size.m,
          product.shape.size.k, tile_tokens, x_sharers),
        weight_turn_bytes(tile_rows * kBoxBytes),
        weight_stage_bytes(turns * weight_turn_bytes),
        x_turn_bytes(squares * tile_tokens * kBoxBytes),
        x_stage_bytes(turns * x_turn_bytes),
        x_offset(weight_stages * weight_stage_bytes),
        // A warpgroup reads 64 rows, though the tile may end sooner.
        bytes(x_offset + std::max(x_stages * x_stage_bytes, sm90::kSquareBytes)) {
    require(std::max(weight_stages, x_stages) <= sm90::kMaxStages && x_stages >= 2,
            "from 2 to 12 stages");
  }

  static int row_bytes(const Shape& shape) {
    return shape.format == Format::kInt4 ? ceil_div(shape.size.k, kRunDepth) * (kRunDepth / 2)
                                         : shape.size.k;
  }

  // This and the next two are each for a lone thread. L2 may be asked before the prior kernel ends.
  __device__ __forceinline__ void prefetch_weight(const Course& course, int row, int steps) const {
    __builtin_assume(weight.k_major());
#pragma unroll 1
    for (int line = 0; line < min(steps, course.steps) * course.turns; ++line) {
      weight.template prefetch<kSquareSide>(0, row,
                                            (course.first_step * course.turns + line) * kBoxBytes);
    }
  }

  __device__ __forceinline__ void feed_weight(Pipeline& ring, char* memory, const Course& course,
                                              int row, bool evicts) const {
    const auto loop = [&](auto load) {
      int byte = course.first_step * course.turns * kBoxBytes;
#pragma unroll 1
      for (int step = 0; step < course.steps; ++step, ring.advance()) {
        uint64_t* barrier = ring.acquire(course.turns * weight.tile_bytes());
        char* target = memory + ring.stage() * weight_stage_bytes;
#pragma unroll 1
        for (int turn = 0; turn < course.turns; ++turn, byte += kBoxBytes) {
          load(target + turn * weight_turn_bytes, barrier, byte);
        }
      }
    };
    using enum sm90::CacheHint;
    __builtin_assume(weight.k_major());
    weight.stream<kSquareSide>(0, row, {}, loop, evicts ? EVICT_FIRST : EVICT_NORMAL);
  }

  template <int kTokens, int kSquares>
  __device__ __forceinline__ void feed_x(Pipeline& ring, char* memory, const Course& course,
                                         int token, const sm90::Share& share = {}) const {
    constexpr int kUnitStages = 2 / kSquares;
    const auto loop = [&](auto load) {
#pragma unroll 1
      for (int i = 0; i < course.units() * kUnitStages; ++i, ring.advance()) {
        char* target = memory + x_offset + ring.stage() * x_stage_bytes;
        int k = course.depth(i / kUnitStages, 0) + i % kUnitStages * kSquareSide;
        uint64_t* barrier = ring.acquire(course.turns * kSquares * x.tile_bytes());
#pragma unroll 1
        for (int turn = 0; turn < course.turns; ++turn, k += kUnitDepth << course.shift) {
#pragma unroll
          for (int square = 0; square < kSquares; ++square, target += kTokens * kBoxBytes) {
            load(target, barrier, k + square * kSquareSide);
          }
        }
      }
    };
    __builtin_assume(x.k_major());
    x.stream<kSquareSide>(0, token, share, loop);
  }
};

}  // namespace hpc::quant::weights
