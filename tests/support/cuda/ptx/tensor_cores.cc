// mma and ldmatrix, with the layouts of the PTX manual's "Matrix Fragments for mma.m16n8k16"
// and "for mma.m16n8k8". There a lane's group is lane / 4, and its place in the group lane % 4.
#include "decoder.h"

namespace {

constexpr int M = 16, N = 8;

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
  constexpr int COUNT = Format::COUNT, K = 4 * COUNT * B_REGISTERS, SUMS = HALF_SUMS ? 2 : 4;
  const Operand *d = instruction.operands, *a = d + SUMS, *b = a + 2 * B_REGISTERS, *c = b + B_REGISTERS;
  using Row = float __attribute__((vector_size(N * sizeof(float))));
  float left[M][K];
  Row right[K], sums[M];
  EACH_LANE(lane) {
    int group = lane / 4, place = lane % 4;
    for (int r = 0; r < B_REGISTERS; r++)
      for (int i = 0; i < COUNT; i++) {
        int k = (4 * r + place) * COUNT + i;
        left[group][k] = Format::element(warp.at<u32>(a[2 * r])[lane], i);
        left[group + 8][k] = Format::element(warp.at<u32>(a[2 * r + 1])[lane], i);
        right[k][group] = Format::element(warp.at<u32>(b[r])[lane], i);
      }
    for (int i = 0; i < 4; i++)
      sums[group + i / 2 * 8][2 * place + i % 2] =
          HALF_SUMS ? F16::element(warp.at<u32>(c[i / 2])[lane], i % 2) : warp.at<float>(c[i])[lane];
  }
  for (int k = 0; k < K; k++)
    for (int row = 0; row < M; row++) sums[row] += left[row][k] * right[k];
  EACH_LANE(lane) {
    auto sum = [&](int i) { return sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; };
    for (int i = 0; i < SUMS; i++)
      warp.at<u32>(d[i])[lane] = HALF_SUMS ? u32(to_f16(sum(2 * i + 1))) << 16 | to_f16(sum(2 * i)) : to_bits(sum(i));
  }
  warp.block->counts.mma++;
}

void matrix_multiply(Decoder& d) {
  int deep = d.choose({"m16n8k8", "m16n8k16"});
  d.require(d.take("sync") && d.take("aligned") && d.take("row") && d.take("col") && deep >= 0);
  Type sum = d.type(), factor = d.type();
  d.require(d.type() == factor && d.type() == sum);
  Handler run = nullptr;
  if (sum == F32 && factor.kind == 't' && !deep) run = multiply_fragments<Tf32, 2, false>;
  if (sum == F32 && factor.kind == 'g') run = deep ? multiply_fragments<Bf16, 2, false> : multiply_fragments<Bf16, 1, false>;
  if (sum == F32 && factor.kind == 'h') run = deep ? multiply_fragments<F16, 2, false> : multiply_fragments<F16, 1, false>;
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
  Packet rows[LANES];
  addresses_of(warp, instruction.operands[count], instruction.offset, addresses);
  load(warp, instruction, instruction.space, addresses, sizeof(Packet), ALL >> (LANES - 8 * count), rows, PLAIN);
  for (int i = 0; i < count; i++) {
    auto matrix = reinterpret_cast<const u16(*)[8]>(rows + 8 * i);
    u32* result = warp.at<u32>(instruction.operands[i]);
    EACH_LANE(lane) {
      int group = lane / 4, first = lane % 4 * 2;
      result[lane] = instruction.mode ? u32(matrix[first + 1][group]) << 16 | matrix[first][group]
                                      : u32(matrix[group][first + 1]) << 16 | matrix[group][first];
    }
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
