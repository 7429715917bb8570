"""Values that differ from one example of a batch to the next."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Each:
    """A value that differs by example, along a new first axis. A plain tensor is shared."""

    rows: Tensor


class Examples:
    """A batch of `count` examples, which may be a free size."""

    def __init__(self, count: int) -> None:
        self.count = count

    def of(self, value: Each | Tensor) -> Tensor:
        """The value with a first axis of examples. A shared one is broadcast."""
        return value.rows if isinstance(value, Each) else value.expand(self.count, *value.shape)

    def aligned(self, value: Each | Tensor, rank: int) -> Tensor:
        """As `of`, with axes inserted so that it broadcasts against examples of that rank."""
        tensor = self.of(value)
        return tensor.reshape(self.count, *[1] * (rank + 1 - tensor.ndim), *tensor.shape[1:])

    def like(self, tensor: Tensor, out: Tensor) -> Tensor:
        """Reshaped so that each example has the shape of `out`."""
        return tensor.reshape(self.count, *out.shape)
