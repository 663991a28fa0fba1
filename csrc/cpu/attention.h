// One task is one head of one sample. Its real keys and values are copied once into scratch
// memory, so masks and padding cost nothing after that. Queries go through in blocks, and scores
// are held transposed, [key, query]: a vector spans queries, so the softmax needs no reduction
// across lanes, and memory is keys × kQueryBlock rather than keys × queries.
//
// The backward pass recomputes the probabilities P and needs nothing saved. With dP = dO Vᵀ and
// dS = P (dP - rowsum(P dP)), both ungated, the gates' gradients come almost free:
//   d gate = sum(P dP),    d score_gate = gate * scale * sum(Q * (dS K)).
#pragma once

#include "panels.h"

namespace advmask {
namespace {

constexpr Index kQueryBlock = 64;
constexpr Index kLookaheadKeys = 128;  // longer heads hide their own loads, and fill L2

// One head of one sample, and its scratch memory.
struct Head {
  const Attention& call;
  Index sample, head, first_row = 0, queries, keys, real_keys = 0;
  const std::uint8_t* mask;
  float gate, score_gate;
  Panels k, v, dk, dv, q, grad_out, transposed, result, p, dp;
  mutable Lookahead ahead;

  Head(const Attention& call, Index task)
      : call(call), sample(task / call.heads), head(task % call.heads),
        queries(call.queries), keys(call.keys),
        mask(call.key_mask ? call.key_mask + sample * call.keys : nullptr),
        gate(call.gates ? call.gates[task] : 1),
        score_gate(call.score_gates ? call.score_gates[task] : 1) {
    if (call.offsets) {
      first_row = call.offsets[sample];
      queries = keys = call.offsets[sample + 1] - first_row;
    }
    for (Index key = 0; key < keys; ++key) real_keys += attends(key);
  }

  bool attends(Index key) const { return !mask || mask[key]; }

  float* row(const HeadTensor& x, Index index) const {
    return x.data + sample * x.batch_stride + head * x.head_stride +
           (first_row + index) * x.row_stride;
  }

  void allocate() {
    const Index width = round_up(call.head_size, kPanel);
    const Index height = real_keys | 1;  // odd, so that panels fall in different cache sets
    float* next = static_cast<float*>(scratch(
        sizeof(float) * (height * (4 * width + 2 * kQueryBlock) + 4 * kQueryBlock * width)));
    auto take = [&](Panels& matrix, Index rows, Index columns) {
      matrix = {next, rows};
      next += rows * columns;
    };
    take(q, kQueryBlock, width), take(grad_out, kQueryBlock, width);
    take(result, kQueryBlock, width), take(transposed, width, kQueryBlock);
    take(k, height, width), take(v, height, width), take(p, height, kQueryBlock);
    take(dk, height, width), take(dv, height, width), take(dp, height, kQueryBlock);
  }

  // Plans to fetch the next open head's inputs during this head's `products`.
  void look_ahead(Index products, const HeadTensor* upstream) {
    const Index last = call.batch * call.heads - 1;
    Index task = sample * call.heads + head + 1;
    for (const Index end = task + call.heads; task < smaller(end, last); ++task) {
      if (!call.gates || call.gates[task] != 0) break;
    }
    if (task > last || keys > kLookaheadKeys || queries > kLookaheadKeys) return;
    const Head next(call, task);
    if (next.gate == 0 || next.score_gate == 0 || next.keys > kLookaheadKeys) return;
    next.fetch(ahead, call.k, next.keys), next.fetch(ahead, call.v, next.keys);
    next.fetch(ahead, call.q, next.queries);
    if (upstream) next.fetch(ahead, *upstream, next.queries);
    const Index tiles = ceil_div(real_keys, kTileRows) * ceil_div(queries, kPanel);
    ahead.spread_over(products * tiles, call.head_size);
  }

  void fetch(Lookahead& plan, const HeadTensor& x, Index rows) const {
    if (x.data) plan.add(row(x, 0), rows, x.row_stride);
  }

  void zero(const HeadTensor& x, Index rows) const {
    for (Index i = 0; x.data && i < rows; ++i) fill_zeros(row(x, i), call.head_size);
  }

  void pack_keys(const HeadTensor& x, Panels to) const {
    for (Index key = 0, real = 0; key < keys; ++key) {
      if (attends(key)) pack_row(row(x, key), call.head_size, to, real++);
    }
  }

  // Writes consecutive rows of `from` to the real keys, or with a `step` of 0 its first to all.
  void unpack_keys(Panels from, Index step, float factor, const HeadTensor& x) const {
    for (Index key = 0, real = 0; key < keys; ++key) {
      if (attends(key)) unpack_row(from, step * real++, factor, row(x, key), call.head_size);
      else fill_zeros(row(x, key), call.head_size);
    }
  }

  // scores[key, query] = by_key · x for a block of x's rows, which stay packed in `block`.
  void score(Panels by_key, const HeadTensor& x, Index first, Index count, Panels block,
             Panels scores) const {
    const Index padded = round_up(count, kLanes);
    for (Index i = 0; i < count; ++i) pack_row(row(x, first + i), call.head_size, block, i);
    for (Index d = 0; d < call.head_size; d += kPanel) {
      fill_zeros(block.at(count, d), (padded - count) * kPanel);
    }
    transpose(block, padded, call.head_size, transposed);
    multiply_panels<false>(by_key, transposed, scores, real_keys, count, call.head_size, ahead);
  }

  // Leaves the softmax's numerators in p, and the inverses of their sums in `inverse`.
  void exponentiate(Index count, float* inverse) const {
    const float factor = call.scale * score_gate;
    const Index end = real_keys * kPanel;
    for (Index query = 0; query < count; query += kLanes) {
      float* scores = p.at(0, query);
      Vec most = splat(-__builtin_inff()), total = {};
      for (Index i = 0; i < end; i += kPanel) {
        const Vec scaled = load(scores + i) * factor;
        store(scores + i, scaled);
        most = scaled > most ? scaled : most;
      }
      for (Index i = 0; i < end; i += kPanel) {
        const Vec numerator = exp_nonpositive(load(scores + i) - most);
        store(scores + i, numerator);
        total += numerator;
      }
      store(inverse + query, 1.0f / total);
    }
  }

  // Normalises p, turns dp into dS, and returns sum(P dP).
  float softmax_backward(Index count, const float* inverse) const {
    const Index end = real_keys * kPanel;
    Vec total = {};
    for (Index query = 0; query < count; query += kLanes) {
      float *weights = p.at(0, query), *grads = dp.at(0, query);
      const Vec normaliser = load(inverse + query);
      Vec expected = {};
      for (Index i = 0; i < end; i += kPanel) {
        const Vec weight = load(weights + i) * normaliser;
        store(weights + i, weight);
        expected += weight * load(grads + i);
      }
      for (Index i = 0; i < end; i += kPanel) {
        store(grads + i, load(weights + i) * (load(grads + i) - expected));
      }
      total += expected;
    }
    return sum_lanes(total);
  }

  // The first row of `to` becomes the sum of x's rows, or of those that are real keys.
  void sum_rows(const HeadTensor& x, bool over_keys, Panels to) const {
    for_vectors(call.head_size, [&](Index d, Index lanes) {
      Vec total = {};
      for (Index i = 0; i < (over_keys ? keys : queries); ++i) {
        if (!over_keys || attends(i)) total += load(row(x, i) + d, lanes);
      }
      store(to.at(0, d), total);
    });
  }

  float dot(Panels a, Panels b, Index rows) const {
    Vec total = {};
    for (Index d = 0; d < call.head_size; d += kLanes) {
      for (Index i = 0; i < rows; ++i) total += load(a.at(i, d)) * load(b.at(i, d));
    }
    return sum_lanes(total);
  }

  void forward(const HeadTensor& out) {
    if (gate == 0 || real_keys == 0) return zero(out, queries);
    allocate();
    if (score_gate == 0) {
      sum_rows(call.v, true, result);
      for (Index i = 0; i < queries; ++i) {
        unpack_row(result, 0, gate / real_keys, row(out, i), call.head_size);
      }
      return;
    }
    fetch(ahead, out, queries);
    look_ahead(2, nullptr);
    pack_keys(call.k, k), pack_keys(call.v, v);
    for (Index first = 0; first < queries; first += kQueryBlock) {
      const Index count = smaller(kQueryBlock, queries - first);
      float inverse[kQueryBlock];
      score(k, call.q, first, count, q, p);
      exponentiate(count, inverse);
      multiply_panels<true>(p, v, result, count, call.head_size, real_keys, ahead);
      for (Index i = 0; i < count; ++i) {
        unpack_row(result, i, gate * inverse[i], row(out, first + i), call.head_size);
      }
    }
  }

  struct GateGradients {
    double gate = 0, score_gate = 0;
  };

  GateGradients backward(const HeadTensor& upstream, const AttentionGradients& grads) {
    const bool empty = real_keys == 0 || queries == 0;
    const bool closed = gate == 0 || empty;
    const bool uniform = score_gate == 0 && !(call.exact_score_gates && grads.score_gates);
    if (closed || uniform) zero(grads.q, queries), zero(grads.k, keys);
    if (closed) zero(grads.v, keys);
    if (empty || (closed && !(call.exact_gates && grads.gates))) return {};
    allocate();
    if (!uniform) return backward_by_blocks(upstream, closed ? AttentionGradients{} : grads);
    sum_rows(upstream, false, grad_out), sum_rows(call.v, true, result);
    if (grads.v.data && !closed) unpack_keys(grad_out, 0, gate / real_keys, grads.v);
    return {double(dot(grad_out, result, 1)) / real_keys, 0};
  }

  GateGradients backward_by_blocks(const HeadTensor& upstream, const AttentionGradients& grads) {
    const Index size = call.head_size;
    const float score_factor = gate * score_gate * call.scale;
    GateGradients total;
    fetch(ahead, grads.q, queries), fetch(ahead, grads.k, keys), fetch(ahead, grads.v, keys);
    look_ahead(5, &upstream);
    pack_keys(call.k, k), pack_keys(call.v, v);
    for (Index first = 0; first < queries; first += kQueryBlock) {
      const Index count = smaller(kQueryBlock, queries - first);
      float inverse[kQueryBlock];
      score(k, call.q, first, count, q, p);
      exponentiate(count, inverse);
      score(v, upstream, first, count, grad_out, dp);
      total.gate += softmax_backward(count, inverse);
      if (!grads.q.data && !grads.score_gates) continue;
      multiply_panels<true>(dp, k, result, count, size, real_keys, ahead);
      if (grads.score_gates) total.score_gate += gate * call.scale * dot(q, result, count);
      if (!grads.q.data) continue;
      for (Index i = 0; i < count; ++i) {
        unpack_row(result, i, score_factor, row(grads.q, first + i), size);
      }
      multiply_panels<false>(p, grad_out, dv, real_keys, size, count, ahead, first > 0);
      multiply_panels<false>(dp, q, dk, real_keys, size, count, ahead, first > 0);
    }
    if (grads.q.data) unpack_keys(dk, 1, score_factor, grads.k), unpack_keys(dv, 1, gate, grads.v);
    return total;
  }
};

inline void zero_rows_past_offsets(const Attention& call, const HeadTensor& x) {
  if (!call.offsets || !x.data) return;
  for (Index row = call.offsets[call.batch]; row < call.queries; ++row) {
    for (Index head = 0; head < call.heads; ++head) {
      fill_zeros(x.data + row * x.row_stride + head * x.head_stride, call.head_size);
    }
  }
}

void attention_forward(const Attention& call, const HeadTensor& out) {
  parallel_for(call.batch * call.heads, [&](Index task) { Head(call, task).forward(out); });
  zero_rows_past_offsets(call, out);
}

void attention_backward(const Attention& call, const HeadTensor& grad_out,
                        const AttentionGradients& grads) {
  parallel_for(call.batch * call.heads, [&](Index task) {
    const auto total = Head(call, task).backward(grad_out, grads);
    if (grads.gates) grads.gates[task] = total.gate;
    if (grads.score_gates) grads.score_gates[task] = total.score_gate;
  });
  zero_rows_past_offsets(call, grads.q);
  zero_rows_past_offsets(call, grads.k);
  zero_rows_past_offsets(call, grads.v);
}

}  // namespace
}  // namespace advmask
