"""GELU's gradient, whether or not its slope can be saved in place of its input."""

import torch
import torch.nn.functional as F

from tests.support.compare import Functions

USES = {
    "alone": F.gelu,
    "transposed": lambda h: F.gelu(h.mT),
    "a part": lambda h: F.gelu(h[:, 1:]),
    "both halves": lambda h: F.gelu(h[:2]) * F.gelu(h[2:]),
    "repeated": lambda h: F.gelu(h[0].expand(4, 6)),
    "beside its input": lambda h: F.gelu(h) * h,
}


def test_gradients_equal_eager():
    torch.manual_seed(0)
    a, b, c = torch.randn(4, 3), torch.randn(3, 6), torch.randn(1, 3)

    def between_matmuls(use):
        return lambda a, b, c: use(a @ b).reshape(-1, 1) @ c

    functions = Functions({name: (between_matmuls(use), a, b, c) for name, use in USES.items()})
    for name in functions:
        functions.check(name)
