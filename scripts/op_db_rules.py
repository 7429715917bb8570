"""What is compared for ops that have more than one right answer.

A rule takes the op's results and then its arguments, and runs in the brick and in eager alike. The
first line of its docstring goes into the page of supported ops.
"""

import torch

UNAMBIGUOUS = {}


def compares(*names):
    def register(rule):
        UNAMBIGUOUS.update(dict.fromkeys(names, rule))
        return rule

    return register


@compares("empty", "empty_like", "empty_strided", "empty_permuted")
@compares("new_empty", "new_empty_strided")
def _uninitialised(result, *args, **kwargs):
    """The values are uninitialised, so only shape and dtype count."""
    return torch.zeros_like(result)


@compares("resize_", "resize_as_")
def _grown(result, x, *args, **kwargs):
    """Only the shape and the elements that were there before count."""
    return torch.zeros_like(result), result.flatten()[: x.numel()]


@compares("half", "bfloat16")
def _narrowed(result, *args, **kwargs):
    """A brick gives 16-bit results as float32, so the rounded values count."""
    return result.float()


@compares("linalg.eigh")
def _eigenpairs(result, *args, **kwargs):
    """An eigenvector's sign is free, so its squares count, and the matrix that the pairs make."""
    values, vectors = result
    return values, vectors**2, (vectors * values.unsqueeze(-2)) @ vectors.mT


@compares("svd", "svd_lowrank", "pca_lowrank")
def _singular_triples(result, *args, **kwargs):
    """A singular vector's sign is free, so the values count, the product, and orthonormality."""
    u, values, v = result
    rank = values.shape[-1]
    product = (u[..., :rank] * values.unsqueeze(-2)) @ v[..., :rank].mT
    return values, product, (u.mT @ u).detach(), (v.mT @ v).detach()


@compares("linalg.svd")
def _transposed_singular_triples(result, *args, **kwargs):
    """A singular vector's sign is free, so the values count, the product, and orthonormality."""
    return _singular_triples((result.U, result.S, result.Vh.mT))
