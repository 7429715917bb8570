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
