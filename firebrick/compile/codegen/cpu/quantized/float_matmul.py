"""Multiplies a quantized weight by float activations."""

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.evaluation import MemRefs, Point
from firebrick.compile.codegen.iteration import share
from firebrick.compile.codegen.matrices import Matrices
from firebrick.compile.codegen.quantized import QuantizedWeight
from firebrick.compile.ir.expressions import FLOAT32
from firebrick.compile.ir.kernel import Kernel, QuantizedMatmul


def float_matmul(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: QuantizedMatmul
) -> None:
    matrices, weight = Matrices.of(spec, main_op), QuantizedWeight.of(memories, main_op)
    (_, rows, columns), left = matrices.shape, matrices.left
    for item in share(kernel, rows * columns, spec.elements):
        row, column = item // columns, item % columns
        with kernel.loop(0, matrices.k_size, carry=[kernel.constant(0, FLOAT32)]) as (k, total):
            value = weight.element(*((k, column) if main_op.transposed else (column, k)))
            total.update([total[0] + memories[left.buffer].load(left.at(0, row, k)) * value])
        index = matrices.index(0, row, column)
        Point(kernel, memories, index, -1, None, total[0]).run(matrices.epilogue)
