// Copies a convolution's operands, of any strides, into lines of channels for the copy engine.
#pragma once

#include "core/context.h"
#include "core/images.h"

namespace hpc::sm90::conv {

// Each part of an fp32 value is stored at this many times the scale of the one before, so that
// none underflows. Three parts hold the value exactly.
constexpr float kPartScale = 256.0f;

// The target is dense: [image, row, column, part, group, channel]. Channels are padded with zeros.
struct Rearrangement {
  int element_bytes;  // Of the source.
  int parts;          // More than one cuts fp32 into bf16.
  Extent images, rows, columns, groups, channels;
  int padded_channels;  // A multiple of 8.
};

struct Rearranged {
  const void* source;
  void* target;  // Null for no copy.
  Rearrangement layout;
};

struct RearrangeParams {
  Rearranged first, second;
};

void rearrange(const Context& context, const RearrangeParams& params);

}  // namespace hpc::sm90::conv
