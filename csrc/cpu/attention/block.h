// The scores of one block of listed queries, which the forward and backward passes share.
//
// Scores are held transposed, [key, query]: a vector spans queries, so the softmax needs no
// reduction across lanes, and a query's band, gates and dropout key are just its lane of a vector.
// Memory is keys × kQueryBlock. A panel of queries computes only the keys that one of them sees.
//
// Sums over keys go in chunks that start at fixed multiples, and unseen keys add exact zeros, so a
// query's result does not depend on which others share its block.
#pragma once

#include "dropout.h"
#include "queries.h"

namespace advmask {
namespace {

constexpr Index kQueryBlock = 64;
constexpr Index kKeyChunk = 96;  // whole tiles, whose operands stay in L1

template <class Body>
ADVMASK_INLINE void for_chunks(Range keys, Body body) {
  for (Index begin = keys.begin; begin < keys.end;) {
    const Index end = smaller(keys.end, (begin / kKeyChunk + 1) * kKeyChunk);
    body(Range{begin, end});
    begin = end;
  }
}

inline void pack_keys(const Group& group, const HeadTensor& x, Index width, Range keys, Panels to) {
  const KeyRows rows = group.key_rows(x);
  for (Index key = keys.begin; key < keys.end; ++key) {
    pack_row(rows.at(group.position(key)), width, 1, to, key);
  }
}

struct Block {
  const Group& group;
  const Attention& call;
  Lookahead ahead;
  Panels k, v;        // by real key
  Panels q;           // by query, times the scale and the score gate
  Panels transposed;  // [feature, query]
  Panels p;           // [key - keys.begin, query]
  const Query* queries;
  Index count;
  Range keys, panel_keys[kQueryBlock / kPanel];
  bool has_edges;  // whether queries of one panel see different keys

  explicit Block(const Group& group)
      : group(group), call(group.call),
        ahead(larger(call.head_size, call.value_size) * bytes_of(call.q.dtype)) {}

  void lay_out(Arena& arena) {
    q = arena.panels(kQueryBlock, call.head_size);
    const Index features = round_up(larger(call.head_size, call.value_size), kLanes);
    transposed = arena.panels(features, kQueryBlock);
    k = arena.panels(group.real_keys, call.head_size);
    v = arena.panels(group.real_keys, call.value_size);
    p = arena.panels(group.real_keys, kQueryBlock);
  }

  void pack(Range seen, bool needs_scores) const {
    if (needs_scores) pack_keys(group, call.k, call.head_size, seen, k);
    else k.from(seen.begin).clear(seen.size(), call.head_size);
    pack_keys(group, call.v, call.value_size, seen, v);
  }

  // Moves to the block of `list` that starts at `first`.
  void select(const QueryList& list, Index first) {
    queries = list.items + first, count = smaller(kQueryBlock, list.count - first);
    keys = {}, has_edges = false;
    for (Index column = 0; column < count; column += kPanel) {
      Range seen = queries[column].keys, common = seen;
      for (Index i = column + 1; i < smaller(count, column + kPanel); ++i) {
        seen = {smaller(seen.begin, queries[i].keys.begin), larger(seen.end, queries[i].keys.end)};
        common = common.within(queries[i].keys);
      }
      has_edges |= common.size() < seen.size();
      panel_keys[column / kPanel] = seen, keys = keys.joined(seen);
    }
  }

  // Calls body(i, query, its row of x) for each query.
  template <class Body>
  ADVMASK_INLINE void for_rows(const HeadTensor& x, Body body) const {
    const QueryRows rows = group.query_rows(x);
    const Query* const list = queries;
    for (Index i = 0, end = count; i < end; ++i) {
      body(i, list[i], rows.at(list[i].head, list[i].index));
    }
  }

  ADVMASK_INLINE Row row(const HeadTensor& x, Index i) const {
    return group.query_row(x, queries[i].head, queries[i].index);
  }

  // Where a key's scores start, for the vector of queries from `column` on.
  ADVMASK_INLINE float* at(Panels scores, Index key, Index column) const {
    return scores.at(key - keys.begin, column);
  }

  Range keys_of(Index column) const { return panel_keys[column / kPanel]; }

  bool computes_every_key() const {
    for (Index column = 0; column < count; column += kPanel) {
      if (keys_of(column).size() < group.real_keys) return false;
    }
    return true;
  }

  // Calls body(column, queries, keys) on each panel's share of a chunk.
  template <class Body>
  ADVMASK_INLINE void for_panels(Range chunk, Body body) const {
    for (Index column = 0; column < count; column += kPanel) {
      const Range seen = chunk.within(keys_of(column));
      if (!seen.empty()) body(column, smaller(kPanel, count - column), seen);
    }
  }

  // Of one product, as the Lookahead counts it.
  Index work() const {
    Index total = 0;
    for_panels(keys, [&](Index, Index, Range seen) { total += seen.size(); });
    return total * call.head_size;
  }

  // scores[key, i] = by_key[key] · by_query[i].
  void multiply_keys(Panels by_key, Panels by_query, Index width, Panels scores) {
    by_query.from(count).clear(round_up(count, kLanes) - count, width);
    for (Index column = 0; column < count; column += kLanes) {
      transpose_rows(by_query, width, transposed, column);
    }
    for_chunks(keys, [&](Range chunk) {
      for_panels(chunk, [&](Index column, Index columns, Range seen) {
        multiply_panels<false>(by_key.from(seen.begin), transposed.from(0, column),
                               scores.from(seen.begin - keys.begin, column), seen.size(), columns,
                               width, ahead);
      });
    });
  }

  // by_query[i] (+)= the sum over a chunk of weights[key, i] * by_key[key].
  void sum_keys(Range chunk, Panels weights, Panels by_key, Index width, Panels by_query) {
    for_panels(chunk, [&](Index column, Index columns, Range seen) {
      multiply_panels<true>(weights.from(seen.begin - keys.begin, column), by_key.from(seen.begin),
                            by_query.from(column), columns, width, seen.size(), ahead,
                            seen.begin > keys_of(column).begin);
    });
  }

  // Leaves the scores in p, with -inf where a key is hidden.
  void score() {
    const Index width = call.head_size;
    for_rows(call.q, [to = q, width, scale = call.scale](Index i, const Query& query, Row from) {
      if (query.score_gate == 0) to.from(i).clear(1, width);
      else pack_row(from, width, scale * query.score_gate, to, i);
    });
    multiply_keys(k, q, width, p);
    for (Index column = 0; column < count; column += kLanes) {
      if (call.mask.data) add_mask(column);
      if (has_edges) hide_unseen(column);
    }
  }

  // The largest score of each of a vector of queries.
  Vec largest(Index column) const {
    const Range seen = keys_of(column);
    const float* scores = at(p, seen.begin, column);
    Vec most[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
    Index left = seen.size();
    for (; left >= 4; left -= 4, scores += 4 * kPanel) {
      for (int i = 0; i < 4; ++i) most[i] = maximum(load(scores + i * kPanel), most[i]);
    }
    for (Index i = 0; i < left; ++i) most[0] = maximum(load(scores + i * kPanel), most[0]);
    return maximum(maximum(most[0], most[1]), maximum(most[2], most[3]));
  }

  Bits dropout_keys(Index column) const {
    Bits row_keys = {};
    for (Index i = 0; i < smaller(kLanes, count - column); ++i) {
      row_keys[i] = dropout_row_key(group, queries[column + i].head, queries[column + i].index);
    }
    return row_keys;
  }

 private:
  // Lanes past the last query repeat it, so that they too hold a valid softmax.
  Index query_of(Index lane) const { return smaller(lane, count - 1); }

  void add_mask(Index column) const {
    const Range seen = keys_of(column);
    const char* rows[kLanes];
    for (Index i = 0; i < kLanes; ++i) rows[i] = row(call.mask, query_of(column + i)).data;
    with_mask_type(call.mask.dtype, [&](auto type) {
      for (Index key = seen.begin; key < seen.end; key += kLanes) {
        const Index lanes = smaller(kLanes, seen.end - key);
        Vec bias[kLanes];
        for (Index i = 0; i < kLanes; ++i) {
          bias[i] = load_bias<decltype(type)>(group, rows[i], key, lanes);
        }
        transpose(bias);
        float* scores = at(p, key, column);
        for (Index i = 0; i < lanes; ++i, scores += kPanel) {
          store(scores, add_bias(load(scores), bias[i]));
        }
      }
    });
  }

  // Visits only the edges of the band, where the lanes differ.
  void hide_unseen(Index column) const {
    const Range seen = keys_of(column);
    Range common = seen;
    for (Index i = 0; i < kLanes; ++i) common = common.within(queries[query_of(column + i)].keys);
    if (common.size() == seen.size()) return;
    Ints begins = {}, ends = {};
    for (Index i = 0; i < kLanes; ++i) {
      const Range own = queries[query_of(column + i)].keys;
      begins[i] = own.begin, ends[i] = own.end;
    }
    float* scores = at(p, seen.begin, column);
    for (std::int32_t key = seen.begin; key < common.begin; ++key, scores += kPanel) {
      store(scores, begins <= key ? load(scores) : splat(-kInfinity));
    }
    scores = at(p, common.end, column);
    for (std::int32_t key = common.end; key < seen.end; ++key, scores += kPanel) {
      store(scores, ends > key ? load(scores) : splat(-kInfinity));
    }
  }
};

}  // namespace
}  // namespace advmask
