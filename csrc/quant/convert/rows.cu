// Quantizes rows that fit in registers, in one pass, perhaps after a norm or a gate.
#include "device/activation.cuh"
#include "device/row_reducer.cuh"
#include "quant/convert/coder.cuh"
#include "quant/convert/convert.h"

namespace hpc::quant::convert {
namespace {

template <class T, Source kSource>
__global__ void __launch_bounds__(2048 / sizeof(T))
    quantize_rows_kernel(const __grid_constant__ RowsParams params) {
  const Coded& out = params.out;
  const int threads = params.threads, columns = params.columns;
  const unsigned group = thread_quotient(threadIdx.x, threads);
  const int member = threadIdx.x - group * threads;
  const unsigned place = blockIdx.x * thread_quotient(blockDim.x, threads) + group;
  const bool has_row = place < params.rows;
  const int64_t row = has_row ? place : 0;
  const auto column = [&](int slot) { return (slot * threads + member) * kOctet; };
  const auto count = [&](int slot) { return has_row ? columns - column(slot) : 0; };
  const auto each_slot = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot < params.slots) visit(slot);
    }
  };
  const auto load = [&](const T* source, Octet<T>(&octets)[kSlots]) {
    load_octets(octets, 0, columns, [&](int slot) { return source + column(slot); }, count);
  };

  const RowTiling tiling{.threads = threads, .exchange = Exchange::kNone};
  const RowMeeting meeting{};
  RowReducer reducer(tiling, meeting);
  await_prior_kernels();
  Octet<T> values[kSlots], others[kSlots] = {};
  load(params.x.row<T>(row), values);

  // A norm or a gate is rounded to T, as if it had been an op of its own.
  if constexpr (kSource == Source::kSwiglu) {
    load(params.other.row<T>(row), others);
    each_slot([&](int slot) {
      values[slot] = Octet<T>::from(
          [&](int i) { return activate<Activation::kSilu, T>(values[slot][i]) * others[slot][i]; });
    });
  } else if constexpr (kSource == Source::kRmsNorm) {
    if (params.other.data) {
      load(params.other.row<T>(row), others);
      T* total = static_cast<T*>(params.total) + row * columns;
      each_slot([&](int slot) {
        values[slot] = values[slot] + others[slot];
        store_octet(total + column(slot), count(slot), values[slot]);
      });
    }
    if (params.weight) {
      load(static_cast<const T*>(params.weight), others);
    } else {
      each_slot([&](int slot) { others[slot] = Octet<T>::from([](int) { return 1.0f; }); });
    }
    float squares = 0;
    each_slot([&](int slot) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) squares = fmaf(values[slot][i], values[slot][i], squares);
    });
    squares = reducer.within_part(Sums<1>{squares}).values[0];
    const float factor = rsqrtf(squares / columns + params.eps);
    each_slot([&](int slot) {
      values[slot] =
          Octet<T>::from([&](int i) { return values[slot][i] * factor * others[slot][i]; });
    });
  }

  const unsigned down = out.block_rows == 1 ? row : unsigned(row) / out.block_rows;
  const int64_t first_block = int64_t{down} * out.blocks_across;
  Coder coders[kSlots] = {};
  if (out.blocks_across == 1) {
    if (params.measures) {
      Range range = Range::identity();
#pragma unroll
      for (const Octet<T>& each : values) range = Range::merge(range, Range::of(each));
      coders[0] = Coder::found(out, reducer.within_part(range));
      if (has_row && member == 0) coders[0].publish(out, first_block);
    } else {
      coders[0] = Coder::given(out, first_block);
    }
#pragma unroll
    for (Coder& coder : coders) coder = coders[0];
  } else {
    const unsigned width = out.block_columns;
    each_slot([&](int slot) {
      if (params.measures) {
        coders[slot] = Coder::found(out, merge_lanes(Range::of(values[slot]), width / kOctet));
        if (count(slot) > 0 && (column(slot) & (width - 1)) == 0) {
          coders[slot].publish(out, first_block + (column(slot) >> (__ffs(width) - 1)));
        }
      } else if (count(slot) > 0) {
        coders[slot] = Coder::given(out, first_block + column(slot) / width);
      }
    });
  }
  emit(out, values, params.slots, columns, 1, params.measures, [&](int slot) {
    return Destination{row * out.stride, column(slot), has_row, coders[slot]};
  });
}

}  // namespace

void quantize_rows(const Context& context, const RowsParams& params) {
  const int block_rows = params.block_threads / params.threads;
  const LaunchShape shape{ceil_div(params.rows, block_rows), params.block_threads};
  dispatch_float(params.dtype, [&]<class T>() {
    using enum Source;
    dispatch_value<kPlain, kRmsNorm, kSwiglu>(params.source, [&]<Source kSource>() {
      launch<quantize_rows_kernel<T, kSource>>(context, shape, params);
    });
  });
}

}  // namespace hpc::quant::convert
