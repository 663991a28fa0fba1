// Vectors of ADVMASK_LANES floats in the compiler's own notation, so that one source serves every
// instruction set.
#pragma once

#include "api.h"

#define ADVMASK_INLINE inline __attribute__((always_inline))

namespace advmask {
namespace {

constexpr Index kLanes = ADVMASK_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

ADVMASK_INLINE Vec splat(float x) { return x - Vec{}; }
ADVMASK_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
ADVMASK_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }

// The first `count` lanes, and zeros in the rest.
ADVMASK_INLINE Vec load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes] = {};
  __builtin_memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}

ADVMASK_INLINE void store(float* to, Vec x, Index count) {
  if (count >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  __builtin_memcpy(to, lanes, count * sizeof(float));
}

// Calls body(start, lanes) along a row. The whole vectors compile without a check for the tail.
template <class Body>
ADVMASK_INLINE void for_vectors(Index width, Body body) {
  Index start = 0;
  for (; start + kLanes <= width; start += kLanes) body(start, kLanes);
  if (start < width) body(start, width - start);
}

ADVMASK_INLINE float sum_lanes(Vec x) {
  float total = 0;
  for (Index lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

ADVMASK_INLINE void fill_zeros(float* to, Index count) {
  __builtin_memset(to, 0, count * sizeof(float));
}

// e^x for x <= 0, as 2^n times a series in the remainder. NaN stays NaN. Results under e^-60
// become 0, so that later products never turn into slow subnormals.
ADVMASK_INLINE Vec exp_nonpositive(Vec x) {
  constexpr float kRounder = 12582912.0f + 127;  // leaves round(y) + 127 in the low bits of y + it
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * (1 / 720.0f) + 1 / 120.0f;
  series = series * r + 1 / 24.0f;
  series = series * r + 1 / 6.0f;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return x < -60.0f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

template <class Task>
void parallel_for(Index count, const Task& task) {
  run_tasks(
      count, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); }, &task);
}

}  // namespace
}  // namespace advmask
