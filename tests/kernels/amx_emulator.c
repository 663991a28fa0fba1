// Carries out the AMX instructions that this processor refuses, so that the shipped machine code
// runs anywhere with AVX-512. It follows Intel's instruction set reference, and aborts on anything
// that the hardware would refuse.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())
enum { kNoPrefix, kPrefix66, kPrefixF3, kPrefixF2 };

typedef union {
  uint8_t u8[64];
  int8_t s8[64];
  uint16_t bf16[32];
  uint32_t u32[16];
  float f32[16];
} Row;

static __thread struct {
  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shape;
  Row tiles[8][16];
} state;

static struct sigaction earlier;
long emulated_products;

static float widened(uint16_t bf16) { return (Row){.u32 = {(uint32_t)bf16 << 16}}.f32[0]; }

static void configure(const void* from) {
  memset(&state, 0, sizeof state);
  memcpy(&state.shape, from, 64);
  REQUIRE(state.shape.palette == 1 && state.shape.start_row == 0);
  for (int i = 0; i < 14; ++i) REQUIRE(state.shape.reserved[i] == 0);
  for (int i = 0; i < 16; ++i) {
    REQUIRE(state.shape.bytes[i] <= (i < 8 ? 64 : 0) && state.shape.rows[i] <= (i < 8 ? 16 : 0));
  }
}

static void multiply(int c, int a, int b, int is_int8) {
  const uint16_t* bytes = state.shape.bytes;
  const uint8_t* rows = state.shape.rows;
  REQUIRE(c != a && a != b && b != c && rows[c] > 0);
  REQUIRE(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b]);
  for (int m = 0; m < rows[c]; ++m) {
    for (int k = 0; k < rows[b]; ++k) {
      Row *sums = &state.tiles[c][m], *left = &state.tiles[a][m], *right = &state.tiles[b][k];
      for (int n = 0; n < bytes[c] / 4; ++n) {
        for (int i = 0; is_int8 && i < 4; ++i) {
          sums->u32[n] += left->u8[4 * k + i] * right->s8[4 * n + i];
        }
        for (int i = 0; !is_int8 && i < 2; ++i) {
          sums->f32[n] += widened(left->bf16[2 * k + i]) * widened(right->bf16[2 * n + i]);
        }
      }
    }
  }
  __atomic_add_fetch(&emulated_products, 1, __ATOMIC_RELAXED);
}

// A memory operand. A tile's rows lie `scaled_index` apart.
typedef struct {
  char* base;
  int64_t scaled_index;
  const uint8_t* next;
} Operand;

static Operand decode(const uint8_t* code, const greg_t* saved) {
  static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
  const int mode = code[4] >> 6, high_base = !(code[1] & 0x20), high_index = !(code[1] & 0x40);
  Operand found = {.next = code + 5};
  int base = code[4] & 7;
  if (mode == 3) return found;
  const int has_index = base == 4;
  if (has_index) {
    const int sib = *found.next++, index = (sib >> 3 & 7) + 8 * high_index;
    found.scaled_index = index == 4 ? 0 : saved[places[index]] * (1 << (sib >> 6));
    base = sib & 7;
  }
  const int has_no_base = mode == 0 && base == 5;
  int32_t displacement = 0;
  if (mode == 1) displacement = (int8_t)*found.next++;
  if (mode == 2 || has_no_base) memcpy(&displacement, found.next, 4), found.next += 4;
  const greg_t without_base = has_index ? 0 : (greg_t)found.next;
  found.base = (char*)(has_no_base ? without_base : saved[places[base + 8 * high_base]]);
  found.base += displacement;
  return found;
}

static void on_illegal_instruction(int number, siginfo_t* info, void* context) {
  greg_t* saved = ((ucontext_t*)context)->uc_mcontext.gregs;
  const uint8_t* code = (const uint8_t*)saved[REG_RIP];
  REQUIRE(code[0] == 0xc4 && (code[1] & 31) == 2);  // VEX, in the map 0F38
  const int prefix = code[2] & 3, opcode = code[3], tile = code[4] >> 3 & 7;
  const Operand operand = decode(code, saved);
  if (opcode == 0x49 && prefix == kNoPrefix) {
    if (code[4] == 0xc0) memset(&state, 0, sizeof state);
    else configure(operand.base + operand.scaled_index);
  } else if (opcode == 0x4b && (prefix == kPrefixF2 || prefix == kPrefixF3)) {
    REQUIRE(state.shape.rows[tile] > 0);
    for (int row = 0; row < state.shape.rows[tile]; ++row) {
      char* memory = operand.base + row * operand.scaled_index;
      if (prefix == kPrefixF2) memcpy(&state.tiles[tile][row], memory, state.shape.bytes[tile]);
      else memcpy(memory, &state.tiles[tile][row], state.shape.bytes[tile]);
    }
  } else {
    REQUIRE((opcode == 0x5e && prefix == kPrefix66) || (opcode == 0x5c && prefix == kPrefixF3));
    multiply(tile, code[4] & 7, ~code[2] >> 3 & 7, opcode == 0x5e);
  }
  saved[REG_RIP] = (greg_t)operand.next;
}

void start(void) {
  const struct sigaction own = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &own, &earlier);
}

void stop(void) { sigaction(SIGILL, &earlier, NULL); }
