// Conversions to and from the quantized formats. hpc_ops/quant/launches.py fills these structs.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"
#include "quant/convert/coded.h"

namespace hpc::quant::convert {

// The most octets (8 neighbours in a row) that a thread holds of a row, and the side of a tile.
constexpr int kSlots = 4, kTile = 128;

// What is quantized: x, rms_norm(x + other) * weight, or silu(x) * other.
enum class Source : int { kPlain, kRmsNorm, kSwiglu };

struct RowsParams {
  Rows x;
  Rows other;
  const void* weight;
  void* total;  // Takes the norm's x + other.
  float eps;
  Source source;
  Coded out;  // If it `measures`, a block is a row or up to 256 of its columns, a power of two.
  int rows;
  int columns;
  int threads;  // For a row: a power of two from 4 to a warp, or whole warps.
  int block_threads;
  int slots;
  DType dtype;
  bool measures;  // Whether the scales are to be found, and not given.
};

struct Target {
  Coded coded;       // Absent if its data is null.
  uint32_t* ranges;  // Two words for each block, if blocks are measured and span tiles.
};

struct TilesParams {
  Rows x;
  Target straight;
  Target turned;  // Takes the transpose. It has `ranges` if and only if the other does.
  int rows;
  int columns;
  DType dtype;
  bool measures;
};

struct DequantizeParams {
  Coded in;
  void* out;
  int rows;
  int columns;
  DType dtype;
};

struct SumsParams {
  Rows codes;
  int32_t* sums;
  int rows;
  int columns;
};

void quantize_rows(const Context& context, const RowsParams& params);
void quantize_tiles(const Context& context, const TilesParams& params);
void dequantize(const Context& context, const DequantizeParams& params);
void code_sums(const Context& context, const SumsParams& params);

}  // namespace hpc::quant::convert
