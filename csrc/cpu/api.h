// What the bindings and the per-instruction-set builds share. All data is float32, and strides
// count elements.
#pragma once

#include <cstdint>

namespace advmask {

using Index = std::int64_t;

// [batch, head, row, feature] with contiguous features. Packed tensors have a batch stride of 0.
struct HeadTensor {
  float* data;
  Index batch_stride, head_stride, row_stride;
};

struct Attention {
  HeadTensor q, k, v;
  const float *gates, *score_gates;  // [batch, heads], or null
  const std::uint8_t* key_mask;      // [batch, keys], or null
  const std::int32_t* offsets;       // [batch + 1], or null when padded
  Index batch, heads, head_size;
  Index queries, keys;  // a sample's rows when padded; all rows when packed
  float scale;
  bool exact_gates, exact_score_gates;
};

// Null where not wanted; q, k and v come all or none.
struct AttentionGradients {
  HeadTensor q, k, v;
  float *gates, *score_gates;
};

// out[rows, columns] = x[rows, depth] * weights + bias, or += with `accumulate`.
struct Product {
  const float *x, *packed_weights, *bias;
  float* out;
  Index rows, depth, columns;
  bool accumulate;
};

// Which blocks of `size` columns, or of `size` steps of depth, each packed sample needs.
struct OpenHeads {
  const std::uint8_t* is_open;  // [batch, blocks]
  const std::int32_t* offsets;  // [batch + 1]
  Index batch, blocks, size;
};

struct Norm {
  const float *weight, *bias;
  Index width;
  float eps;
};

struct Variant {
  const char* name;
  Index panel_width;
  void (*attention_forward)(const Attention&, const HeadTensor& out);
  void (*attention_backward)(const Attention&, const HeadTensor& grad_out,
                             const AttentionGradients&);
  void (*multiply)(const Product&);
  void (*multiply_into_heads)(const Product&, const OpenHeads&);
  void (*multiply_from_heads)(const Product&, const OpenHeads&);
  void (*add_norm)(const Norm&, float* x, const float* residual, float* out, Index rows);
  void (*add_norm_backward)(const Norm&, float* grad, const float* summed, Index rows);
  void (*bias_gelu)(const float* bias, const float* x, float* out, Index rows, Index width);
  void (*bias_gelu_backward)(const float* bias, const float* x, float* grad, Index rows,
                             Index width);
};

// The runtime is compiled once, for the baseline instruction set. Variants use it in place of the
// standard library, whose inline functions the linker would share between instruction sets.

// Threads for parallel work started by the calling thread.
void set_threads(int count);
Index thread_count();
void run_tasks(Index count, void (*task)(const void* context, Index index), const void* context);
// This thread's reusable, cache-line-aligned memory. A later call invalidates it.
void* scratch(Index bytes);

}  // namespace advmask
