// Expands codes to values. A thread takes an octet from each of a few neighbouring rows.
#include <algorithm>
#include <bit>

#include "core/launch.cuh"
#include "quant/convert/coder.cuh"
#include "quant/convert/convert.h"

namespace hpc::quant::convert {
namespace {

constexpr int kThreads = 256, kLines = 4;

// A block is 2^lane_bits threads wide, and `spans` blocks cover a row.
template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ DequantizeParams params, int lane_bits,
                      unsigned spans) {
  const Coded& in = params.in;
  const int lane = threadIdx.x & ((1 << lane_bits) - 1);
  const int column = ((blockIdx.x % spans << lane_bits) + lane) * kOctet;
  const int top =
      (blockIdx.x / spans * (kThreads >> lane_bits) + (threadIdx.x >> lane_bits)) * kLines;
  const int count = params.columns - column, lines = params.rows - top;
  const unsigned across = column / unsigned(in.block_columns);
  unsigned down = top / unsigned(in.block_rows), within = top - down * in.block_rows;
  await_prior_kernels();
  if (count <= 0) return;

  Codes codes[kLines];
  Coder coders[kLines];
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    if (line >= lines) break;
    const uint8_t* row = static_cast<const uint8_t*>(in.data) + (top + line) * in.stride;
    coders[line] = Coder::given(in, int64_t{down} * in.blocks_across + across);
    codes[line] =
        in.format == Format::kInt4 ? load_nibbles(row, column) : load_codes(row + column, count);
    if (++within == in.block_rows) ++down, within = 0;
  }
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    if (line >= lines) break;
    T* row = static_cast<T*>(params.out) + int64_t{top + line} * params.columns;
    store_octet(row + column, count, coders[line].template decode<T>(codes[line], in.format));
  }
}

}  // namespace

void dequantize(const Context& context, const DequantizeParams& params) {
  const unsigned octets = ceil_div(params.columns, kOctet);
  const int lane_bits = std::bit_width(std::min(octets, 64u) - 1);
  const unsigned spans = ceil_div(octets, 1u << lane_bits);
  const int64_t blocks = spans * ceil_div<int64_t>(params.rows, (kThreads >> lane_bits) * kLines);
  dispatch_float(params.dtype, [&]<class T>() {
    launch<dequantize_kernel<T>>(context, {blocks, kThreads}, params, lane_bits, spans);
  });
}

}  // namespace hpc::quant::convert
