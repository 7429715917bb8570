"""A model of transformers that is too large to load. Its matrices stay on the meta device.

Making a recipe runs the model a few times, to see what it can do. For those runs every matrix is a
view of one block of random numbers, which is only as large as the largest.
"""

import json
import warnings
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.dtypes import from_numpy
from firebrick.export.recipe import Recipe
from firebrick.export.weights.checkpoints import Checkpoint
from firebrick.export.weights.pretrained import file_of, head_keys, is_bare_config
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.adapters import CONFIG as ADAPTER_CONFIG
from firebrick.runtime.errors import BuildError
from firebrick.runtime.system.detect import allocatable, available_memory

# A model of fewer bytes is always loaded, and a tensor of fewer elements.
LEAST_BYTES, LEAST_ELEMENTS = 256 << 20, 1 << 16
# A build needs room beside the model, so it loads one only if memory could hold this many.
_COPIES = 3
_DEVIATION = 0.02  # of transformers' own initial weights


@dataclass(frozen=True)
class Oversized:
    model: Any
    weights: Path | None
    """For `Recipe`. Without a checkpoint, the model's initialisers give the values."""
    _matrices: list[nn.Parameter]

    def unload(self) -> None:
        """Takes the random numbers away again."""
        for matrix in self._matrices:
            _swap(matrix, torch.empty_like(matrix, device="meta"))


def load_oversized(kind: Any, repo: str, config: Any, *, new_head: bool) -> Oversized | None:
    """None if the model fits in memory, or if its checkpoint is not safetensors."""
    with torch.device("meta"):
        model = kind._from_config(deepcopy(config), dtype=torch.float32)
    size = sum(each.nbytes for each in model.parameters())
    if size < LEAST_BYTES or allocatable(available_memory()) >= _COPIES * size:
        return None
    is_seeded = is_bare_config(Path(repo), config)
    weights = None if is_seeded else _safetensors_of(repo)
    # `load_pretrained` refuses a folder that also holds an adapter.
    if not (is_seeded or weights) or file_of(repo, ADAPTER_CONFIG):
        return None
    if is_seeded:
        warnings.warn(f"{repo} has no weights, so the model's are random.", stacklevel=4)
    if model.can_generate() and file_of(repo, "generation_config.json"):
        model.generation_config = type(model.generation_config).from_pretrained(repo)
    own = model.state_dict(keep_vars=True)
    model.new_head_keys = set()
    if weights and new_head:
        model.new_head_keys = head_keys(model) - Checkpoint(weights).shapes.keys()
    _fill(model, {id(own[key]) for key in model.new_head_keys}, None)
    # peft copies a classifier's head, so that needs its true values.
    head = set() if model.get_output_embeddings() else {id(own[key]) for key in head_keys(model)}
    matrices = [
        each
        for each in model.parameters()
        if each.is_meta and each.numel() >= LEAST_ELEMENTS and id(each) not in head
    ]
    everything = set(map(id, (*model.parameters(), *model.buffers())))
    _fill(model, everything - set(map(id, matrices)), weights)
    block = torch.empty(max((each.numel() for each in matrices), default=0)).normal_(0, _DEVIATION)
    for matrix in matrices:
        _swap(matrix, block[: matrix.numel()].view(matrix.shape))
    return Oversized(model, weights, matrices)


def _safetensors_of(repo: str) -> Path | None:
    """The file or the index, once all its shards are on this machine."""
    if not (index := file_of(repo, "model.safetensors.index.json")):
        return file_of(repo, "model.safetensors")
    if not Path(repo).is_dir():
        for shard in set(json.loads(index.read_bytes()).get("weight_map", {}).values()):
            if not file_of(repo, shard):
                raise BuildError(f"{repo} lacks {shard}, which its index names.")
    return index


def _fill(model: Any, chosen: Collection[int], weights: Path | None) -> None:
    """Gives the tensors with these ids the values that a build would."""
    if not chosen:
        return
    tensors = tensors_of(Recipe(model, (), weights=weights))
    found = [(x, tensors.values(name)) for name, x in tensors.by_name.items() if id(x) in chosen]
    for tensor, values in found:
        _swap(tensor, from_numpy(np.array(values)))


def _swap(tensor: Tensor, values: Tensor) -> None:
    """The tensor stays the same object, so ties and optimizers keep hold of it."""
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, values)
