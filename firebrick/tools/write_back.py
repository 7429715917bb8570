"""The way back from a brick to the torch module that it was built from."""

import numpy as np
from torch import nn

from firebrick.export.dtypes import from_numpy, numpy_dtype
from firebrick.export.tensors.int8 import Dequantized
from firebrick.runtime.errors import StateError
from firebrick.runtime.manifest import describe
from firebrick.runtime.model import Model, session_of
from firebrick.runtime.privacy.provenance import label
from firebrick.runtime.state.edits import INT8_SUFFIXES
from firebrick.tools.jit.jitted import Jitted


def write_back(model: Model, module: nn.Module | Jitted) -> None:
    """Copies a loaded brick's weights and buffers into a torch module, in place.

    Keys, shapes and dtypes are checked first, so a module that does not fit stays unchanged. An
    int8 weight is dequantized. The optimizer's state is not copied.

    Args:
        model: A model from `load`.
        module: The module that the brick was built from, another with the same `state_dict` layout,
            or a module that `jit` has wrapped.

    Raises:
        StateError: A key, shape or dtype differs, the module is on the meta device, or the model is
            closed.
    """
    trained, current = model.state_dict(), module.state_dict()
    for key in list(trained):
        scales = [key + suffix for suffix in INT8_SUFFIXES[1:]]
        if key in current and all(each in trained and each not in current for each in scales):
            parts = [trained[key], *map(trained.pop, scales)]
            trained[key] = np.asarray(Dequantized(parts, numpy_dtype(current[key].dtype)))
    ours = {key: describe(array.dtype, array.shape) for key, array in trained.items()}
    theirs = {
        key: describe(str(tensor.dtype).removeprefix("torch."), tensor.shape)
        for key, tensor in current.items()
        if not key.endswith("_extra_state")
    }
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise StateError(
                f"The brick has {key}: {ours.get(key, 'nothing')}; the module has "
                f"{theirs.get(key, 'nothing')}. Give the module that the brick was built from."
            )
    if blank := next((key for key in theirs if current[key].is_meta), None):
        raise StateError(
            f"{blank} is on the meta device, which holds no values. "
            'Call module.to_empty(device="cpu") first.'
        )
    current.update({key: from_numpy(array.copy()) for key, array in trained.items()})
    module.load_state_dict(current)
    # A later build from this module must know the privacy budget that its weights have spent.
    label(module.parameters(), session_of(model).account)
