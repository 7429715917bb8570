"""Finds the account of weights that come from outside a model, in arrays or in files.

Weights that carry none count as public, as the recipe's own do.
"""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from firebrick.runtime.format.container import TensorFile
from firebrick.runtime.privacy.account import Account, account_in
from firebrick.runtime.system.files import PathLike

_METADATA_KEY = "firebrick.account"
_LABELS: dict[int, Account] = {}  # by the id of a living tensor, or array that owns its memory


def labelled(state: dict[str, np.ndarray], account: Account) -> dict[str, np.ndarray]:
    """Returns the same arrays. They and their views now carry a copy of the account."""
    label(state.values(), account)
    return state


def label(tensors: Iterable[Any], account: Account) -> None:
    """Attaches a copy of the account to numpy arrays or torch tensors, in place of any other."""
    account = replace(account)
    for owner in map(_owner, tensors):
        if id(owner) in _LABELS:
            _LABELS[id(owner)] = account
        elif account:
            _LABELS[id(owner)] = account
            weakref.finalize(owner, _LABELS.pop, id(owner), None)


def labelled_chunks(chunks: Iterable[Any], account: Account) -> Iterator[Any]:
    account = replace(account)
    return ((name, at, labelled({name: array}, account)[name]) for name, at, array in chunks)


def account_of(arrays: Iterable[Any]) -> Account:
    found = Account()
    for array in arrays:
        if account := _LABELS.get(id(_owner(array))):
            found.include(account)
    return found


def noting_accounts(chunks: Iterable[Any], found: Account) -> Iterator[Any]:
    """The same chunks. `found` gains the account of each as it passes."""
    for chunk in chunks:
        found.include(account_of(chunk if isinstance(chunk, tuple | list) else ()))
        yield chunk


def file_metadata(account: Account) -> Mapping[str, str]:
    """The metadata that carries the account in a plain safetensors file of weights."""
    return {_METADATA_KEY: json.dumps(account.saved())} if account else {}


def account_in_files(path: PathLike) -> Account:
    """The account of a safetensors file, or of those in a folder or beside an index of shards."""
    path, found = Path(path), Account()
    folder = path.parent if path.suffix == ".json" else path
    for each in sorted(folder.glob("*.safetensors")) if folder.is_dir() else [path]:
        file = TensorFile(each)
        try:
            if text := file.metadata.get("firebrick.manifest"):
                found.include(account_in(json.loads(text)["progress"]))
            if text := file.metadata.get(_METADATA_KEY):
                found.include(Account.restored(json.loads(text)))
        except (ValueError, KeyError, TypeError) as error:
            raise file.damaged(f"its privacy account cannot be read ({error!r})") from error
    return found


def first_account(
    progress: Mapping[str, Any], weights: PathLike | None, parameters: Iterable[Any] = ()
) -> Any:
    """A new brick's account, as it is saved: its optimizers' past steps, and its weights' cost."""
    account = account_in(progress)
    account.include(account_of(parameters))
    if weights is not None:
        account.include(account_in_files(weights))
    return account.saved()


def _owner(array: Any) -> Any:
    is_view = isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray)
    return _owner(array.base) if is_view else array
