"""A matmul's arithmetic on indices, which is in 32 bits wherever its sizes allow."""

import math

import numpy as np

from firebrick.compile.codegen.evaluation import offset
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.matrices import Matrices, Walk, unravelled
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Shape
from firebrick.compile.ir.expressions import INT64
from firebrick.runtime.sizes import bound, is_free

# Unsigned division by a constant is the cheaper. A negative stride wraps, and its sum comes right.
WORD = np.dtype(np.uint32)
MOST_IN_A_WORD = 1 << 30  # which leaves room for the indices past the end of a tile


def index_type(matrices: Matrices) -> np.dtype:
    sizes = [math.prod(matrices.shape), matrices.k_size]
    sizes += [each.buffer.size for each in (matrices.left, matrices.right)]
    return WORD if max(map(bound, sizes)) < MOST_IN_A_WORD else INT64


def coordinates(flat: Index, shape: Shape) -> list[Index]:
    """As `unravel`, with no division instruction: free sizes have reciprocals, of 64 bits."""
    if not (isinstance(flat, Value) and is_free(*shape[1:])):
        return unravel(flat, shape)
    return [cast(each, flat.dtype) for each in unravelled(flat.cast(INT64), shape)]


def offset_in(walk: Walk, flat: Index) -> Index:
    return offset(walk.address, coordinates(flat, walk.shape))


def cast(index: Index, dtype: np.dtype) -> Index:
    return index.cast(dtype) if isinstance(index, Value) else index
