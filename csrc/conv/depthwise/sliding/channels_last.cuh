// Neighbouring lanes have neighbouring channels, so threads read and write global memory directly.
#pragma once

#include "conv/depthwise/sliding/channels.cuh"
#include "core/launch.cuh"
#include "device/activation.cuh"

namespace hpc::conv::depthwise {

template <class S>
struct GlobalPort {
  using T = S::T;
  using Word = S::Word;
  const Task& task;
  int rows_ahead;
  // The sector that the thread asks L2 for. Its neighbours ask for the next ones.
  int sector_column, sector_offset;
  Cursor<InGlobal, S::kSpan> source;
  Cursor<InGlobal, S::kWidth> partner, out;

  template <class Rows>
  __device__ __forceinline__ void request(const Rows& rows, int ahead, int first_column) const {
    const int column = first_column + sector_column;
    rows.place.request(rows.existing(ahead) >> column & 1,
                       column * rows.place.column_stride + sector_offset, ahead);
  }

  __device__ __forceinline__ void request_source(int ahead) const {
    constexpr int kOwn = S::kCells * S::Rows::kDown;
#pragma unroll
    for (int i = 0; i < kOwn; i += 8) request(source, ahead, (S::kSpan - kOwn) / 2 + i);
  }

  __device__ __forceinline__ void start() const {
#pragma unroll 1
    for (int ahead = 0; ahead < rows_ahead; ++ahead) {
      request_source(ahead);
      if (task.partner.data) request(partner, ahead, 0);
    }
  }

  __device__ __forceinline__ void read_source(Word (&words)[S::kSpan]) {
    if (rows_ahead) request_source(rows_ahead);
    source.read(words);
  }

  __device__ __forceinline__ void read_partner(Word (&words)[S::kWidth]) {
    if (rows_ahead) request(partner, rows_ahead, 0);
    partner.read(words);
  }

  __device__ __forceinline__ void write(float (&values)[S::kWidth][S::kChannels]) {
    if constexpr (S::kFuses) {
      if (task.partner.data) {
        if (rows_ahead) request(partner, rows_ahead, 0);
        partner.template add_to<T>(values);
      }
      if (task.filter.activation != Activation::kNone) {
        if (task.filter.kept) {
          auto kept = out;
          kept.place.at += static_cast<char*>(task.filter.kept) - static_cast<char*>(task.out.data);
          kept.template write<T>(values);
        }
        with_activation(task.filter.activation, [&]<Activation kKind>() {
#pragma unroll
          for (int i = 0; i < S::kWidth * S::kChannels; ++i) {
            float& sum = values[i / S::kChannels][i % S::kChannels];
            sum = activate<kKind, T>(sum);
          }
        });
      }
    }
    out.template write<T>(values);
  }
};

template <class S, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    channels_last_kernel(const __grid_constant__ Task task, const Strips tiling) {
  using T = S::T;
  extern __shared__ Pack<float> scratch[];
  const Pass& pass = task.pass;
  const BlockChannels<S> block(task, tiling);
  const int member = thread_quotient(threadIdx.x, tiling.lanes);
  const int members = thread_quotient(blockDim.x, tiling.lanes);
  const int lane = threadIdx.x - member * tiling.lanes, channel = block.first + lane * S::kChannels;
  const bool works = member < members && channel < pass.filters;
  const unsigned jobs = works ? pass.images * tiling.bands * tiling.strips : 0;

  const int lanes = block.count / S::kChannels, sector_column = thread_quotient(8 * lane, lanes);
  const int sector_offset = (7 * lane - sector_column * lanes) * S::kChannels * sizeof(T);

  int band, strip;
  const auto port_of = [&](unsigned job) {
    const unsigned line = job / tiling.strips, image = line / tiling.bands;
    strip = job - line * tiling.strips, band = line - image * tiling.bands;
    const int row = band * tiling.band_rows, cell = strip * S::kCells;
    const auto place = [&](const Image& tensor, int top, int left) {
      const Strides& strides = tensor.strides;
      T* const at = tensor.plane<T>(image, channel) + top * strides.row + left * strides.column;
      return InGlobal{reinterpret_cast<char*>(at), strides.row * int{sizeof(T)},
                      static_cast<unsigned>(strides.column * sizeof(T))};
    };
    const auto target = [&](const Image& tensor) {
      const int top = S::Rows::first_target(pass.rows, row);
      const int left = S::Columns::first_target(pass.columns, cell);
      const int bottom = min(top + tiling.band_rows * S::Rows::kUp, pass.rows.target);
      return Cursor<InGlobal, S::kWidth>(place(tensor, top, left), top, bottom, left,
                                         pass.columns.target);
    };
    const int top = S::Rows::first_source(pass.rows, row);
    const int left = S::Columns::first_source(pass.columns, cell);
    const int bottom = top + (tiling.band_rows + S::Rows::kSlots - 1) * S::Rows::kDown;
    const Cursor<InGlobal, S::kSpan> source(place(task.source, top, left), top,
                                            max(min(bottom, pass.rows.source), 0), left,
                                            pass.columns.source);
    return GlobalPort<S>{task,   tiling.rows_ahead,    sector_column,   sector_offset,
                         source, target(task.partner), target(task.out)};
  };

  unsigned job = block.part * members + member;
  GlobalPort<S> port = port_of(job);
  await_prior_kernels();
  if (job < jobs) port.start();
  typename S::PerTap weights = {}, sums = {};
  if constexpr (S::kFilters) block.load_weights(task, lane, reinterpret_cast<T*>(scratch), weights);

  while (job < jobs) {
    slide_down<S>(pass, tiling.band_rows, band == tiling.bands - 1, strip == tiling.strips - 1,
                  port, weights, sums);
    job += tiling.parts * members;
    if (job >= jobs) break;
    const GlobalPort<S> next = port_of(job);
    port.source = next.source, port.partner = next.partner, port.out = next.out;
    port.start();
  }
  if constexpr (S::kCorrelates) {
    block.store_sums(task, lane, member, members, reinterpret_cast<float*>(scratch), sums);
  }
}

}  // namespace hpc::conv::depthwise
