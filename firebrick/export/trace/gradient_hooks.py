"""Gives a parameter's stand-in the hooks that the parameter has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.torch_compat import (
    TorchDispatchMode,
    accumulation_hooks_of,
    gradient_hooks_of,
    identity_of,
    no_dispatch_modes,
    schema_of,
    tree_leaves,
)
from firebrick.export.trace.fake_cache import is_fake

Hook = Callable[..., Any]


@dataclass
class GradientHooks:
    before: list[Hook]  # take the gradient, and may return another
    after: list[Hook]  # take nothing, and run once the gradient has been added to .grad

    @classmethod
    def of(cls, parameter: Tensor) -> "GradientHooks":
        """Its own, and those on the autograd node that accumulates its gradient."""
        before = list((gradient_hooks_of(parameter) or {}).values())
        posts = (accumulation_hooks_of(parameter) or {}).values()
        after: list[Hook] = [partial(hook, parameter) for hook in posts]
        if parameter.is_leaf and not parameter.is_inference():
            with no_dispatch_modes(), torch.inference_mode(False):
                node = torch.autograd.graph.get_gradient_edge(parameter).node
            before += [partial(_on_one, hook) for hook in _others(node.register_prehook)]
            after += [partial(_on_node, hook, parameter) for hook in _others(node.register_hook)]
        return cls(before, after)

    def give_to(self, stand_in: Tensor, name: str) -> None:
        for hook in self.before:
            stand_in.register_hook(hook)
        for hook in self.after:
            stand_in.register_post_accumulate_grad_hook(partial(_after, hook, name))


def _others(register: Callable[[Hook], Any]) -> list[Hook]:
    """An autograd node's hooks. It does not list them, but a new hook's handle holds the table."""
    handle = register(lambda *_: None)
    handle.remove()
    return list(handle.hooks_dict_ref().values())


def _on_one(hook: Hook, gradient: Tensor) -> Tensor | None:
    return (hook((gradient,)) or [None])[0]


def _on_node(hook: Hook, parameter: Tensor) -> None:
    hook((), (parameter.grad,))


def _after(hook: Hook, name: str, stand_in: Tensor) -> None:
    """Runs a post-accumulate hook, which in a brick sees one batch's gradient, not their sum."""
    if not is_fake(stand_in):
        hook()
        return
    gradient = stand_in.grad
    with _Writes() as writes:
        hook()
    own = {identity_of(each.untyped_storage()) for each in (stand_in, gradient) if each is not None}
    if stand_in.grad is not gradient or own & writes.storages:
        raise NotImplementedError(
            f"a hook changes {name} or its gradient after that has been accumulated, which a brick "
            "does outside the model's code. Change the gradient in a hook from register_hook, and "
            "leave the update to the optimizer."
        )


class _Writes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, declared = kwargs or {}, schema_of(op).arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        names = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
        written = filter(is_fake, tree_leaves([given.get(name) for name in names]))
        self.storages |= {identity_of(tensor.untyped_storage()) for tensor in written}
        return op(*args, **kwargs)
