// Whole post-norm layers in one call, for a pass with no gates and no gradient.
#pragma once

#include <vector>

#include "quantized/api.h"

namespace advmask {

struct Dense {
  const QuantizedVariant* quantized;  // or null for float32
  const char* packed;
  const float* bias;  // or null; a quantized layer has its own in `packed`
  Index columns, depth;
};

// A layer with no heads has only the bias of `output`. Where `query` has weights, only the first
// tokens ask, and `projection` gives just keys and values.
struct Layer {
  Dense query, projection, output, expand, contract;
  Norm attention_norm, output_norm;
  const float* gelu_bias;
  Index heads;
};

struct Encoder {
  const Variant* kernels;
  std::vector<Layer> layers;
};

// No sample is empty. The encoder's last layer writes only its first tokens.
struct EncoderPass {
  const float* x;               // [rows, width]
  float* hidden;                // the same; may be x
  float* first_tokens;          // [batch, layers, width]
  const std::int32_t* offsets;  // [batch + 1]
  Index batch, first_layer, end_layer;
};

void run_encoder(const Encoder&, const EncoderPass&);

}  // namespace advmask
