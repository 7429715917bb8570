// Executes AMX's instructions for bfloat16 on an x86-64 processor that lacks them, as SIGILL reports
// each one. It follows the pseudocode of Intel's manual, and counts what would fault there.
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

atomic_long products, faults, configured_threads;

static _Thread_local struct {
  int is_configured, rows[8], bytes[8];
  uint32_t words[8][16][16];
} tiles;

static struct sigaction before;

static void release(void) {
  configured_threads -= tiles.is_configured;
  memset(&tiles, 0, sizeof tiles);
}

static int configure(const uint8_t *data) {
  release();
  int is_valid = data[0] == 1;
  for (int at = 1; at < 64; at++) {
    int is_shape = (at >= 16 && at < 32) || (at >= 48 && at < 56);
    is_valid &= is_shape || !data[at];
  }
  for (int t = 0; t < 8; t++) {
    int bytes = data[16 + 2 * t] | data[17 + 2 * t] << 8, rows = data[48 + t];
    is_valid &= bytes <= 64 && rows <= 16 && !bytes == !rows;
    tiles.bytes[t] = bytes, tiles.rows[t] = rows;
  }
  configured_threads += tiles.is_configured = is_valid;
  return is_valid;
}

static int is_usable(int t) {
  return tiles.is_configured && t < 8 && tiles.rows[t] && tiles.bytes[t] % 4 == 0;
}

static int move(int t, char *memory, int64_t stride, int stores) {
  if (!is_usable(t)) return 0;
  for (int row = 0; row < tiles.rows[t]; row++, memory += stride) {
    void *own = tiles.words[t][row];
    memcpy(stores ? memory : own, stores ? own : memory, tiles.bytes[t]);
  }
  return 1;
}

// Denormal operands count as zero.
static float as_float(uint32_t bits) {
  union { uint32_t bits; float value; } word = {bits & 0x7F800000 ? bits : bits & 0x80000000};
  return word.value;
}

static int multiply(int c, int a, int b) {
  if (!is_usable(c) || !is_usable(a) || !is_usable(b) || c == a || c == b || a == b) return 0;
  if (tiles.rows[c] != tiles.rows[a] || tiles.bytes[c] != tiles.bytes[b]) return 0;
  if (tiles.bytes[a] != 4 * tiles.rows[b]) return 0;
  for (int m = 0; m < tiles.rows[c]; m++) {
    float even[16] = {0}, odd[16] = {0};
    for (int k = 0; k < tiles.rows[b]; k++)
      for (int n = 0; n < 16; n++) {
        uint32_t left = tiles.words[a][m][k], right = tiles.words[b][k][n];
        even[n] += as_float(left << 16) * as_float(right << 16);
        odd[n] += as_float(left & 0xFFFF0000) * as_float(right & 0xFFFF0000);
      }
    for (int n = 0; n < tiles.bytes[c] / 4; n++) {
      float sum = as_float(tiles.words[c][m][n]) + (even[n] + odd[n]);
      memcpy(&tiles.words[c][m][n], &sum, 4);
    }
  }
  products++;
  return 1;
}

static void execute(int signal, siginfo_t *info, void *context) {
  static const int numbered[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  // Each has a VEX prefix of three bytes, for the map 0F38 with W and L zero.
  if (code[0] != 0xC4 || (code[1] & 31) != 2 || code[2] & 0x84) {
    sigaction(SIGILL, &before, 0);
    return;
  }
  int high = ~code[1] >> 5 & 7, third = ~code[2] >> 3 & 15, mode = code[4] >> 6;
  int first = (code[4] >> 3 & 7) | (high & 4) << 1, second = (code[4] & 7) | (high & 1) << 3;
  int has_sib = mode != 3 && (second & 7) == 4;
  int64_t base = 0, index = 0;
  if (mode != 3) {
    if (has_sib) {
      int sib = *next++, scaled = (sib >> 3 & 7) | (high & 2) << 2;
      index = scaled == 4 ? 0 : registers[numbered[scaled]] << (sib >> 6);
      second = (sib & 7) | (high & 1) << 3;
    }
    int has_base = mode || (second & 7) != 5;
    int32_t displacement = 0;
    if (mode == 1) displacement = (int8_t)*next++;
    if (mode == 2 || !has_base) memcpy(&displacement, next, 4), next += 4;
    base = displacement + (has_base ? registers[numbered[second]] : has_sib ? 0 : (int64_t)next);
  }
  enum { NONE, F3 = 2, F2 };
  int is_done = 0;
  switch (code[3] << 8 | (code[2] & 3) << 4 | (mode == 3)) {
    case 0x4900 | NONE << 4: is_done = configure((uint8_t *)(base + index)); break;
    case 0x4901 | NONE << 4: release(), is_done = 1; break;
    case 0x4901 | F2 << 4:
      if ((is_done = is_usable(first))) memset(tiles.words[first], 0, sizeof *tiles.words);
      break;
    case 0x4B00 | F2 << 4: is_done = has_sib && move(first, (char *)base, index, 0); break;
    case 0x4B00 | F3 << 4: is_done = has_sib && move(first, (char *)base, index, 1); break;
    case 0x5C01 | F3 << 4: is_done = multiply(first, second, third); break;
  }
  faults += !is_done;
  registers[REG_RIP] = (greg_t)next;
}

void install(void) {
  struct sigaction action = {.sa_sigaction = execute, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, &before);
}
