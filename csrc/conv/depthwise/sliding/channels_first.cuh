// Threads slide down the planes of a tile that shared memory holds.
#pragma once

#include "conv/depthwise/run.cuh"
#include "conv/depthwise/sliding/channels.cuh"
#include "core/launch.cuh"

namespace hpc::conv::depthwise {

template <class S>
struct SharedPort {
  using Word = S::Word;
  bool has_residual;
  Cursor<InShared, S::kSpan> source;
  Cursor<InShared, S::kWidth> partner, out;

  __device__ __forceinline__ void read_source(Word (&words)[S::kSpan]) { source.read(words); }
  __device__ __forceinline__ void read_partner(Word (&words)[S::kWidth]) { partner.read(words); }

  __device__ __forceinline__ void write(float (&values)[S::kWidth][1]) {
    if (S::kFuses && has_residual) partner.template add_to<typename S::T>(values);
    out.template write<typename S::T>(values);
  }
};

template <class S, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    channels_first_kernel(const __grid_constant__ Task task, const Strips tiling) {
  using T = S::T;
  using Rows = S::Rows;
  extern __shared__ Pack<float> scratch[];
  char* const source_room = reinterpret_cast<char*>(scratch);
  char* const out_room = source_room + tiling.source_bytes;
  char* const partner_room = out_room + (S::kFilters ? tiling.target_bytes : 0);

  const Pass& pass = task.pass;
  const BlockChannels<S> block(task, tiling);
  const int members = tiling.tile_bands * tiling.strips;
  const int lane = thread_quotient(threadIdx.x, members), member = threadIdx.x - lane * members;
  const int tile_band = thread_quotient(member, tiling.strips);
  const int strip = member - tile_band * tiling.strips, cell = strip * S::kCells;
  const int tile_rows = tiling.tile_bands * tiling.band_rows;
  const unsigned tiles = ceil_div<unsigned>(tiling.bands, tiling.tile_bands);

  struct Tile {
    int first_band;
    Run<T> source, partner, out;
  };
  const auto tile_of = [&](unsigned job) {
    const int image = job / tiles, index = job - image * tiles, row = index * tile_rows;
    const auto target = [&](const Image& tensor, void* room) {
      return Run<T>(tensor.plane<T>(image, block.first), room, block.count,
                    Rows::first_target(pass.rows, row), tile_rows * Rows::kUp, pass.rows.target,
                    pass.columns.target);
    };
    // Several planes are one run only with all their rows.
    const int top = tiling.lanes > 1 ? 0 : Rows::first_source(pass.rows, row);
    const int rows =
        tiling.lanes > 1 ? pass.rows.source : (tile_rows + Rows::kSlots - 1) * Rows::kDown;
    return Tile{index * tiling.tile_bands,
                {task.source.plane<T>(image, block.first), source_room, block.count, top, rows,
                 pass.rows.source, pass.columns.source},
                target(task.partner, partner_room),
                target(task.out, out_room)};
  };
  const auto fetch = [&](unsigned job) {
    const Tile tile = tile_of(job);
    tile.source.fetch(threadIdx.x, blockDim.x);
    if (task.partner.data) tile.partner.fetch(threadIdx.x, blockDim.x);
    sm80::close_copy_group();
  };

  const unsigned jobs = pass.images * tiles;
  await_prior_kernels();
  fetch(block.part);
  typename S::PerTap weights = {}, sums = {};
  if constexpr (S::kFilters)
    block.load_weights(task, lane, reinterpret_cast<T*>(out_room), weights);

#pragma unroll 1
  for (unsigned job = block.part; job < jobs; job += tiling.parts) {
    const Tile tile = tile_of(job);
    const int band = tile.first_band + tile_band, row = band * tiling.band_rows;
    sm80::await_copy_groups<0>();
    __syncthreads();
    if (lane < block.count && band < tiling.bands) {
      const int top = Rows::first_target(pass.rows, row);
      const int left = S::Columns::first_target(pass.columns, cell);
      SharedPort<S> port{
          task.partner.data != nullptr,
          tile.source.template cursor<S::kSpan>(lane, Rows::first_source(pass.rows, row),
                                                S::Columns::first_source(pass.columns, cell)),
          tile.partner.template cursor<S::kWidth>(lane, top, left),
          tile.out.template cursor<S::kWidth>(lane, top, left)};
      slide_down<S>(pass, tiling.band_rows, band == tiling.bands - 1, strip == tiling.strips - 1,
                    port, weights, sums);
    }
    __syncthreads();
    if (job + tiling.parts < jobs) fetch(job + tiling.parts);
    if constexpr (S::kFilters) tile.out.template store<S::kFuses>(task, threadIdx.x, blockDim.x);
  }
  if constexpr (S::kCorrelates) {
    block.store_sums(task, lane, member, members, reinterpret_cast<float*>(scratch), sums);
  }
}

}  // namespace hpc::conv::depthwise
