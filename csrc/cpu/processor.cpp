#include "processor.h"

#ifdef ADVMASK_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace advmask {

extern const Variant portable, avx2, avx512;
extern const QuantizedVariant int8_portable, int8_avx2, int8_vnni, int8_amx;
extern const QuantizedVariant bfloat16_avx512, bfloat16_amx;

namespace {

// Linux gives a process the tile registers only on request.
[[maybe_unused]] bool may_use_amx() {
#ifdef ADVMASK_AMX
  constexpr unsigned kBfloat16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) &&
         (features & kBfloat16TilesAndInt8) == kBfloat16TilesAndInt8 &&
         __builtin_cpu_supports("avx512bf16") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<const Variant*> runnable_variants() {
  std::vector<const Variant*> found;
#ifdef ADVMASK_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ADVMASK_EMULATE_AVX512
  if (has_avx2) found.push_back(&avx512);
#else
  if (has_avx2 && __builtin_cpu_supports("avx512f")) found.push_back(&avx512);
#endif
  if (has_avx2) found.push_back(&avx2);
#endif
  found.push_back(&portable);
  return found;
}

std::vector<const QuantizedVariant*> amx_variants() {
#ifdef ADVMASK_AMX
  return {&int8_amx, &bfloat16_amx};
#else
  return {};
#endif
}

std::vector<const QuantizedVariant*> quantized_variants([[maybe_unused]] const Variant& variant) {
  std::vector<const QuantizedVariant*> found;
#ifdef ADVMASK_X86
  if (&variant == &avx512) {
    if (static const bool has_amx = may_use_amx(); has_amx) found = amx_variants();
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&int8_vnni);
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(&bfloat16_avx512);
  }
  if (&variant != &portable) found.push_back(&int8_avx2);
#endif
  found.push_back(&int8_portable);
  return found;
}

}  // namespace advmask
