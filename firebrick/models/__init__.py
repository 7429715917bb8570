"""The model zoo: published models as plain torch modules, and their recipes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from firebrick.models.catalogue import MODELS
from firebrick.runtime.errors import InputError, needs_build_extra

if TYPE_CHECKING:
    from firebrick.export.recipe import Recipe

__all__ = ["names", "recipe"]


def names() -> list[str]:
    """Lists the models of the zoo. It does not need torch.

    Returns:
        The names that `recipe` and the command line's `zoo:NAME` take.
    """
    return list(MODELS)


def recipe(
    name: str, /, preset: str = "tiny", *, seed: int = 0, meta: bool | None = None, **options: Any
) -> "Recipe":
    """Makes a new, untrained model of the zoo, and returns its recipe.

    Args:
        name: One of `names()`.
        preset: "tiny" for a small model, or "paper" for the published size.
        seed: Seeds the weights and the example batches.
        meta: Whether to leave the model on the meta device, so that its weights are never all in
            memory. By default it is left there if it has over a billion parameters.
        **options: Replace settings of the preset. Every model has `batch_size`, `lr`,
            `weight_decay`, `clip_norm` and `free_sizes`. `batch_size` is the most rows in a call,
            or with `free_sizes=False` their exact number, and likewise for a free length. The
            error for an unknown option lists them all.

    Returns:
        A recipe with all the model's calls, ready for `build`. Its `model` is the torch module.

    Raises:
        InputError: The name, the preset or an option is unknown, or a value is invalid.
        MissingExtraError: torch is not installed.
    """
    if name not in names():
        raise InputError(f"The zoo has no model {name!r}; it has {', '.join(MODELS)}.")
    module, _, attribute = MODELS[name].rpartition(".")
    with needs_build_extra("firebrick.models.recipe"):
        model_class = getattr(import_module(f"{__name__}.{module}"), attribute)
    return model_class.make_recipe(name, preset, options, seed, meta)
