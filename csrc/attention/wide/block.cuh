// A block that holds rows of one or two tensors in registers, and streams two others past them.
//
// A warp has 16 rows and a slab of at most 64 columns, so its registers suffice at any depth. The
// warps of the same rows add up their scores in shared memory. Streamed rows are cut into their
// three parts once, on their way into shared memory.
#pragma once

#include <bit>

#include "attention/schedule.cuh"
#include "attention/sm80/products.cuh"
#include "attention/wide/statistics.cuh"
#include "core/launch.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::attention::wide {

using hpc::sm80::Fragment;

// A head's rows from `first` on. Beyond `count` of them, and beyond their depth, are zeros.
struct Lines {
  const Heads& heads;
  int batch, head, first, count, depth;

  // Fills every kEvery-th of the values from a row, kApart columns apart.
  template <int kApart, int kEvery = 1, class Values>
  __device__ __forceinline__ void load(Values* values, int wanted, int row, int column) const {
    const float* source = heads.row<float>(batch, head, first + row) + column;
    const int left = row < count ? depth - column : 0;
#pragma unroll
    for (int i = 0; i < wanted; ++i) {
      values[i * kEvery] = {};
      if (i * kApart < left)
        values[i * kEvery] = *reinterpret_cast<const Values*>(source + i * kApart);
    }
  }
};

// The left factor of a product of 16 x 16 by 16 x 16.
struct SplitFragment {
  Fragment parts[kSplitParts];

  static __device__ __forceinline__ SplitFragment of(const float* values) {
    SplitFragment split;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const SplitPair pair = parts_of(values[2 * i], values[2 * i + 1]);
#pragma unroll
      for (int part = 0; part < kSplitParts; ++part) split.parts[part].words[i] = pair.parts[part];
    }
    return split;
  }
};

template <int kHeadDepth, int kBlockWarps, int kStepRows, int kHeld>
struct Block {
  static constexpr int kDepth = kHeadDepth, kWarps = kBlockWarps, kStep = kStepRows;
  static constexpr int kSlabs = std::bit_ceil(ceil_div(unsigned{kDepth}, 64)),
                       kWidth = kDepth / kSlabs;
  static constexpr int kRows = 16 * kWarps / kSlabs, kThreads = kWarps * kWarpSize;
  // The blocks that a multiprocessor should have registers for.
  static constexpr int kResident = kWarps > 4 ? 1 : kHeld * kDepth * kStep > 1024 ? 2 : 3;
  // The padding spreads eight lines over all banks.
  static constexpr int kLineBytes = 2 * kDepth + 16, kPlaneBytes = kStep * kLineBytes;
  // A thread copies packs of one row, which are this many columns apart.
  static constexpr int kCopiers = kThreads / kStep, kApart = 4 * kCopiers;
  static constexpr int kCopies = ceil_div(kDepth, kApart);

  struct Shared {
    char streamed[2][kSplitParts][kPlaneBytes];
    Fragment low_parts[kHeld][kWidth / 16][kThreads];
    float4 scores[kSlabs > 1 ? kHeld * kStep / 8 * kThreads : 1];
    StreamedStatistics<kStep> statistics;
  };

  using Held = Fragment[kWidth / 16][2];
  using Fetched = float4[kCopies];
  using Scores = float[kStep / 2];
  using Rough = sm80::RoundedBand<kStep / 2>;
  using Sums = float[kWidth / 2];

  static __device__ __forceinline__ Shared& shared() {
    extern __shared__ __align__(16) char wide_shared[];
    return *reinterpret_cast<Shared*>(wide_shared);
  }

  // The warp's place in the block's rows and in the depth.
  static __device__ __forceinline__ int row() { return threadIdx.x / kWarpSize / kSlabs * 16; }
  static __device__ __forceinline__ int slab() { return threadIdx.x / kWarpSize % kSlabs; }
  static __device__ __forceinline__ int column() { return slab() * kWidth; }

  // The lowest part goes to shared memory, for want of registers.
  static __device__ __forceinline__ void hold(Held& held, int tensor, const Lines& lines) {
    float2 pairs[kWidth / 4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lines.load<8, 2>(pairs + half, kWidth / 8, row() + lane_row() + 8 * half,
                       column() + lane_column());
    }
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const auto split = SplitFragment::of(&pairs[4 * k].x);
      held[k][0] = split.parts[0], held[k][1] = split.parts[1];
      shared().low_parts[tensor][k][threadIdx.x] = split.parts[2];
    }
  }

  static __device__ __forceinline__ void fetch(Fetched& packs, const Lines& lines) {
    lines.load<kApart>(packs, kCopies, copied_row(), copied_column());
  }

  // Stores one of kShares shares of the packs. The products call this between their instructions
  // for the tensor that they do not read, so the tensor cores work while it is cut.
  template <int kShares = 1>
  static __device__ __forceinline__ void publish(const Fetched& packs, int tensor, int share = 0) {
    const int own = copied_row() * kLineBytes + 2 * copied_column();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * kShares / kCopies != share) continue;
      if ((i + 1) * kApart > kDepth && i * kApart + copied_column() >= kDepth) break;
      const SplitPair first = parts_of(packs[i].x, packs[i].y);
      const SplitPair second = parts_of(packs[i].z, packs[i].w);
#pragma unroll
      for (int part = 0; part < kSplitParts; ++part) {
        char* target = &shared().streamed[tensor][part][own + 2 * i * kApart];
        *reinterpret_cast<uint2*>(target) = {first.parts[part], second.parts[part]};
      }
    }
  }

  // The products of a held tensor's rows with those of the streamed one of the same number, over
  // the warp's slab. `join` must follow, once every tensor has had its turn and a barrier.
  template <bool kTransposed>
  static __device__ __forceinline__ void score(Scores& scores, const Held& held, int tensor,
                                               const Fetched* other = nullptr) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t line = address(tensor, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const SplitFragment a{{held[k][0], held[k][1], shared().low_parts[tensor][k][threadIdx.x]}};
#pragma unroll
      for (int n = 0; n < kStep; n += 16) {
        multiply<false, kTransposed>(&scores[n / 2], a, line + n * kLineBytes + 32 * k, k > 0);
      }
      if (other) publish<kWidth / 16>(*other, 1 - tensor, k);
    }
#pragma unroll
    for (int i = 0; kSlabs > 1 && i < kStep / 2; i += 4) {
      *partial(tensor, i, slab()) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    }
  }

  static __device__ __forceinline__ void await_slabs() {
    if constexpr (kSlabs > 1) {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + row() / 16), "n"(kSlabs * kWarpSize) : "memory");
    }
  }

  // In the same order in every warp, so that they agree.
  static __device__ __forceinline__ void join(Scores& scores, int tensor) {
#pragma unroll
    for (int i = 0; kSlabs > 1 && i < kStep / 2; i += 4) {
#pragma unroll
      for (int other = 0; other < kSlabs; ++other) {
        const auto part = bits_as<Pack<float>>(float4(*partial(tensor, i, other)));
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[i + j] = other ? scores[i + j] + part[j] : part[j];
      }
    }
  }

  // Adds the streamed rows, weighted.
  static __device__ __forceinline__ void add(Sums& sums, const Scores& weights, int tensor,
                                             const Fetched* other = nullptr) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t line = address(tensor, lane % 16, lane / 16 * 8);
#pragma unroll
    for (int k = 0; k < kStep; k += 16) {
      const auto a = SplitFragment::of(&weights[k / 2]);
#pragma unroll
      for (int n = 0; n < kWidth; n += 16) {
        multiply<true, false>(&sums[n / 2], a, line + k * kLineBytes + 2 * n, true);
        if (other) publish<kStep * kWidth / 256>(*other, 1 - tensor, (k * kWidth / 16 + n) / 16);
      }
    }
  }

  // Likewise, but only their highest parts, by weights in bf16.
  static __device__ __forceinline__ void add_roughly(Sums& sums, const Rough& weights, int tensor) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t line = address(tensor, lane % 16, lane / 16 * 8);
#pragma unroll
    for (int k = 0; k < kStep; k += 16) {
#pragma unroll
      for (int n = 0; n < kWidth; n += 16) {
        const Fragment rows = hpc::sm80::load_matrices<true>(line + k * kLineBytes + 2 * n);
        sm80::multiply_squares<bf16>(&sums[n / 2], weights.squares[k / 16], rows);
      }
    }
  }

  // The tile's rows are those from `start` on, of which `count` exist.
  static __device__ __forceinline__ void store(const Sums& sums, float2 factors,
                                               const Heads& target, int batch, int head, int start,
                                               int count, int depth) {
    const int own = row() + lane_row();
    store_sums(sums, factors, target, target.offset(batch, head, start + own) + column(),
               count - own, depth - column());
  }

  // Runs `kKernel` if the tiling asks for this block, and says so.
  template <auto kKernel, class Call, class... More>
  static bool offer(const Context& context, const Call& call, const AttentionCall& forward,
                    const Tiling& tiling, PieceEntry* pieces, bool holds_keys, int lanes,
                    More... more) {
    static_assert(sizeof(Shared) <= 99 * 1024);
    if (tiling.depth != kDepth || tiling.warps != kWarps || tiling.step != kStep) return false;
    const Schedule schedule(context, forward, {kRows, holds_keys}, lanes, tiling.dealing, pieces);
    launch<kKernel>(context, {tiling.dealing.hands, kThreads, sizeof(Shared)}, call, schedule,
                    Dropout(forward), more...);
    return true;
  }

 private:
  // The rows that half a warp stores at once are spread out, so that they share no bank.
  static __device__ __forceinline__ int copied_row() {
    constexpr int kTogether = 16 / kCopiers;
    const int slot = threadIdx.x / kCopiers;
    return slot / 8 * 8 + slot % kTogether * (8 / kTogether) + slot % 8 / kTogether;
  }

  static __device__ __forceinline__ int copied_column() { return threadIdx.x % kCopiers * 4; }

  static __device__ __forceinline__ uint32_t address(int tensor, int line, int first) {
    return hpc::sm80::shared_address(shared().streamed[tensor]) + line * kLineBytes +
           2 * (column() + first);
  }

  static __device__ __forceinline__ float4* partial(int tensor, int value, int of_slab) {
    const int thread = threadIdx.x + (of_slab - slab()) * kWarpSize;
    return &shared().scores[(tensor * kStep / 8 + value / 4) * kThreads + thread];
  }

  // Swapping the terms gives transposed scores the same bits.
  template <bool kSumsRows, bool kSwapped>
  static __device__ __forceinline__ void multiply(float* sums, const SplitFragment& a,
                                                  uint32_t line, bool adds) {
    Fragment b[kSplitParts];
#pragma unroll
    for (int part = 0; part < kSplitParts; ++part) {
      b[part] = hpc::sm80::load_matrices<kSumsRows>(line + part * kPlaneBytes);
    }
    float fresh[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kSplitTerms; ++i) {
      const SplitTerm term = split_term(i / 2);
      const uint32_t* right = &b[kSwapped ? term.a : term.b].words[i % 2 * 2];
      hpc::sm80::multiply_add<bf16>(fresh[i % 2], a.parts[kSwapped ? term.b : term.a], right[0],
                                    right[1]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i] = adds ? sums[i] + fresh[i / 4][i % 4] : fresh[i / 4][i % 4];
  }
};

template <bool kTransposed, int kCount>
__device__ __forceinline__ void make_scores(float (&products)[kCount], const Scoring& scoring,
                                            const Sequence& sequence, ScorePlace place,
                                            bool is_altered) {
  scale_and_cap<float>(products, scoring);
  if (is_altered && scoring.mask.kind != MaskKind::kNone) {
    if constexpr (kTransposed) {
      add_transposed_mask<float>(products, scoring.mask, sequence, place);
    } else {
      add_mask<float>(products, scoring.mask, sequence, place);
    }
  }
  hide_outside_band<kTransposed>(products, scoring.band, sequence, place);
}

// A tile's rows of a tensor that goes with the queries. With no keys, they must not matter.
__device__ __forceinline__ Lines query_lines(const Heads& heads, const Tile& tile, int depth) {
  const Sequence& sequence = tile.sequence;
  const int count = sequence.keys ? sequence.queries - tile.first : 0;
  return {heads, sequence.batch, tile.lane, sequence.query_start + tile.first, count, depth};
}

// Streams the keys that the tile sees, with k and v as the tensors 0 and 1. A step has two halves.
// `open(other)` reads only the tensor kFirst, and `close(place, is_altered, other)` only the
// second. Each must publish the `other` one. `prepare()` runs while the first rows are on their
// way.
template <class B, int kFirst, class Prepare, class Open, class Close>
__device__ __forceinline__ void stream_keys(const AttentionCall& call, const Tile& tile,
                                            Prepare prepare, Open open, Close close) {
  const Sequence& sequence = tile.sequence;
  const Range rows{tile.first, min(tile.first + B::kRows, sequence.queries)};
  const int head = unsigned(tile.lane) / unsigned(call.size.heads / call.size.kv_heads);
  const auto state = [&](Range keys) {
    return state_of(call.scoring.mask, sequence.batch, tile.lane, rows, keys);
  };
  TileWalk<B::kStep, true> walk(sequence.keys_seen(call.scoring.band, rows.begin, rows.end - 1),
                                state);
  const auto fetch = [&](typename B::Fetched& packs, int tensor, bool exists) {
    B::fetch(packs,
             {tensor ? call.v : call.k, sequence.batch, head, sequence.key_start + walk.position(),
              exists ? sequence.keys - walk.position() : 0,
              tensor ? call.size.value_depth : call.size.depth});
  };
  typename B::Fetched first, second;
  fetch(first, kFirst, true);
  fetch(second, 1 - kFirst, true);
  prepare();
  B::publish(first, kFirst);
#pragma unroll 1
  for (bool has_more = true; has_more;) {
    const ScorePlace place{tile.lane, tile.first + B::row(), walk.position()};
    const bool is_altered = walk.is_altered(), has_rows = place.row < sequence.queries;
    has_more = walk.advance(state);
    fetch(first, kFirst, has_more);
    __syncthreads();
    has_rows ? open(second) : B::publish(second, 1 - kFirst);
    fetch(second, 1 - kFirst, has_more);
    __syncthreads();
    has_rows ? close(place, is_altered, first) : B::publish(first, kFirst);
  }
}

}  // namespace hpc::attention::wide
