// mma and ldmatrix, with the layouts of the PTX manual's "Matrix Fragments for mma.m16n8k16"
// and "for mma.m16n8k8". There a lane's group is lane / 4, and its place in the group lane % 4.
#include "decoder.h"

namespace {

// How many elements a register holds, and their values.
struct F16 {
  static constexpr int COUNT = 2;
  static float element(u32 bits, int i) { return from_f16(bits >> 16 * i); }
};
struct Bf16 {
  static constexpr int COUNT = 2;
  static float element(u32 bits, int i) { return from_bf16(bits >> 16 * i); }
};
struct Tf32 {
  static constexpr int COUNT = 1;
  static float element(u32 bits, int) { return from_bits<float>(bits & ~0x1fffu); }
};

// The operands are D, A, B and C. Each register of B covers 4 * COUNT of the depth, and has two
// of A: one for the upper eight rows and one for the lower.
template <class Format, int B_REGISTERS, bool HALF_SUMS>
void multiply_fragments(Warp& warp, const Instruction& instruction, Mask) {
  constexpr int COUNT = Format::COUNT, SUMS = HALF_SUMS ? 2 : 4;
  const Operand *d = instruction.operands, *a = d + SUMS, *b = a + 2 * B_REGISTERS,
                *c = b + B_REGISTERS;
  // Element i of a register, for all lanes.
  auto unpack = [&](Operand operand, int i, float* __restrict values, auto format) {
    const u32* bits = warp.at<u32>(operand);
    EACH_LANE(lane) values[lane] = format.element(bits[lane], i);
  };
  // Element i of C or D is in the row `group + i / 2 * 8` and the column `2 * place + i % 2`.
  using Group = float __attribute__((vector_size(4 * sizeof(float))));
  Group sums[4][8];
  for (int i = 0; i < 4; i++)
    if (HALF_SUMS) unpack(c[i / 2], i % 2, reinterpret_cast<float*>(sums[i]), F16());
    else memcpy(sums[i], warp.at<u32>(c[i]), sizeof sums[i]);
  // In A and in B alike, element i of step r has the depth `(4 * r + place) * COUNT + i`. A lane's
  // group is its row of A and its column of B.
  for (int r = 0; r < B_REGISTERS; r++)
    for (int i = 0; i < COUNT; i++) {
      float left[2][LANES], right[LANES];
      for (int lower : {0, 1}) unpack(a[2 * r + lower], i, left[lower], Format());
      unpack(b[r], i, right, Format());
      for (int odd : {0, 1}) {
        Group columns[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
          const float* first = right + 4 * odd + k;
          columns[k] = Group{first[0], first[8], first[16], first[24]};
        }
        for (int lower : {0, 1})
#pragma GCC unroll 8
          for (int group = 0; group < 8; group++) {
            const float* row = left[lower] + 4 * group;
            sums[2 * lower + odd][group] += row[0] * columns[0] + row[1] * columns[1] +
                                            row[2] * columns[2] + row[3] * columns[3];
          }
      }
    }
  auto results = reinterpret_cast<float (*)[LANES]>(sums);
  for (int i = 0; i < SUMS; i++)
    if (HALF_SUMS)
      EACH_LANE(lane)
        warp.at<u32>(d[i])[lane] =
            u32(to_f16(results[2 * i + 1][lane])) << 16 | to_f16(results[2 * i][lane]);
    else memcpy(warp.at<u32>(d[i]), results[i], sizeof results[i]);
  warp.block->counts.mma++;
}

void matrix_multiply(Decoder& d) {
  int deep = d.choose({"m16n8k8", "m16n8k16"});
  d.require(d.take("sync") && d.take("aligned") && d.take("row") && d.take("col") && deep >= 0);
  Type sum = d.type(), factor = d.type();
  d.require(d.type() == factor && d.type() == sum);
  Handler run = nullptr;
  if (sum == F32 && factor.kind == 't' && !deep) run = multiply_fragments<Tf32, 2, false>;
  if (sum == F32 && factor.kind == 'g')
    run = deep ? multiply_fragments<Bf16, 2, false> : multiply_fragments<Bf16, 1, false>;
  if (sum == F32 && factor.kind == 'h')
    run = deep ? multiply_fragments<F16, 2, false> : multiply_fragments<F16, 1, false>;
  if (sum.kind == 'h' && factor.kind == 'h' && deep) run = multiply_fragments<F16, 2, true>;
  size_t sums = sum == F32 ? 4 : 2, depth = deep || factor.kind == 't' ? 2 : 1;
  size_t sizes[] = {sums, 2 * depth, depth, sums};
  std::vector<Operand> outputs, inputs;
  for (size_t i = 0; i < 4; i++) {
    d.require(run && d.parts(i).size() == sizes[i]);
    for (Text part : d.parts(i)) (i ? inputs : outputs).push_back(d.value(part, B32));
  }
  d.emit(run, outputs, inputs).flow = Flow::aligned;
}

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i. Each lane then gets two
// neighbours in the row of its group, or in that column if the matrix is transposed.
void load_matrices(Warp& warp, const Instruction& instruction, Mask) {
  int count = instruction.outputs;
  u64 addresses[LANES];
  u8* rows[LANES];
  addresses_of(warp, instruction.operands[count], instruction.offset, addresses);
  load(warp, instruction, instruction.space, addresses, 16, ALL >> (LANES - 8 * count), rows,
       PLAIN);
  for (int i = 0; i < count; i++) {
    u16 matrix[8][8], transposed[8][8];
    for (int row = 0; row < 8; row++) memcpy(matrix[row], rows[8 * i + row], 16);
    if (instruction.mode)
      for (int row = 0; row < 8; row++)
#pragma GCC unroll 8
        for (int column = 0; column < 8; column++) transposed[row][column] = matrix[column][row];
    memcpy(warp.at<u32>(instruction.operands[i]), instruction.mode ? transposed : matrix,
           sizeof matrix);
  }
}

void load_matrix(Decoder& d) {
  int count = d.choose({"x1", "x2", "x4"});
  d.require(d.take("sync") && d.take("aligned") && d.take("m8n8") && d.take("b16") && count >= 0);
  std::vector<Operand> outputs;
  for (Text part : d.parts(0)) outputs.push_back(d.value(part, B32));
  d.require(outputs.size() == 1u << count);
  auto [base, offset] = d.address(1);
  Instruction& instruction = d.emit(load_matrices, outputs, {base});
  instruction.flow = Flow::aligned;
  instruction.space = d.choose({"shared", "shared::cta"}) >= 0 ? Space::shared : Space::generic;
  instruction.offset = offset;
  instruction.mode = d.take("trans");
}

const Opcodes TENSOR_CORES{{"mma", matrix_multiply}, {"ldmatrix", load_matrix}};

}  // namespace
