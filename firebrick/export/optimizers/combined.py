"""Several optimizers over different parameters, as one."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from firebrick.runtime.errors import BuildError


class Combined(Optimizer):
    """Its groups are the members' own dicts, in order, and its state is a view of theirs.

    Member i's attribute `name` is its attribute "i.name".
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members, self.defaults = list(members), {}
        owners: dict[int, int] = {}
        for number, member in enumerate(self.members):
            for p in (p for group in member.param_groups for p in group["params"]):
                if owners.setdefault(id(p), number) != number:
                    raise BuildError(
                        f"Optimizers {owners[id(p)]} and {number} of the list share a parameter "
                        f"of shape {list(p.shape)}. Give each parameter to one of them."
                    )

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        return _States(self.members)

    def __getattr__(self, name: str) -> Any:
        number, dot, own = name.partition(".")
        if not dot:
            raise AttributeError(name)
        return getattr(self.members[int(number)], own)

    def __setattr__(self, name: str, value: Any) -> None:
        number, dot, own = name.partition(".")
        if dot:
            setattr(self.members[int(number)], own, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Combined, (self.members,)

    def __repr__(self) -> str:
        return repr(self.members)

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, saved in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(saved)


def as_one(given: Any, what: str = "Objective's optimizer") -> Optimizer:
    """An optimizer, or a list of them, as one optimizer."""
    members = list(given) if isinstance(given, list | tuple) and given else [given]
    for each in members:
        if not isinstance(each, Optimizer):
            found = f"{'is' if each is given else 'holds'} a {type(each).__name__}"
            raise BuildError(f"{what} {found}; it must be a torch optimizer, or a list of them.")
    members = [member for each in members for member in members_of(each)]
    return members[0] if len(members) == 1 else Combined(members)


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, Combined) else [optimizer]


class _States(MutableMapping[Tensor, dict[str, Any]]):
    def __init__(self, members: list[torch.optim.Optimizer]) -> None:
        self._members = members

    def _own(self, parameter: Tensor) -> dict[Tensor, dict[str, Any]]:
        for member in self._members:
            if parameter in member.state:
                return member.state
        for member in self._members:
            if any(p is parameter for group in member.param_groups for p in group["params"]):
                return member.state
        raise KeyError(parameter)

    def __getitem__(self, parameter: Tensor) -> dict[str, Any]:
        return self._own(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: dict[str, Any]) -> None:
        self._own(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._own(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in member.state for member in self._members)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        states = (x.state[parameter] for x in self._members if parameter in x.state)
        return next(states, default)

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for member in self._members for parameter in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)
