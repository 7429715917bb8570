"""The buffers in which Firebrick's decoders keep a sequence. A brick starts with them empty."""

from collections.abc import Iterator

from torch import Tensor, nn

_NAMES = "_cache_buffers"


def register_cache(module: nn.Module, name: str, zeros: Tensor | None) -> None:
    """Registers a cache buffer. It stays out of the state_dict, and so out of saved files."""
    module.register_buffer(name, zeros, persistent=False)
    setattr(module, _NAMES, {name, *getattr(module, _NAMES, ())})


def cache_buffers(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        names = vars(module).get(_NAMES, ())
        yield from (each for name, each in module.named_buffers(recurse=False) if name in names)
