"""Compile a PyTorch model's training step and inference into one file that runs without torch."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from firebrick import models
from firebrick.runtime.errors import (
    ArgumentError,
    BrickError,
    BuildError,
    DeviceError,
    FileError,
    FirebrickError,
    IndexRangeError,
    InputError,
    MemoryLimitError,
    MissingExtraError,
    RankError,
    ShapeError,
    SpillError,
    StateError,
    UnsupportedError,
    VerificationError,
    needs_build_extra,
)
from firebrick.runtime.loading import load
from firebrick.runtime.model import Model
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.report import Report
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.session import MemoryPlan
from firebrick.runtime.training.trainer import Trainer

if TYPE_CHECKING:
    from firebrick.export.decompositions.table import register_decomposition
    from firebrick.export.frontends.huggingface.recipes import from_huggingface
    from firebrick.export.loops.scan import scan
    from firebrick.export.recipe import Method, Objective, Recipe, Shapes
    from firebrick.runtime.tasks.anomalies import AnomalyDetector
    from firebrick.runtime.tasks.diffusion import Diffuser
    from firebrick.runtime.tasks.forecasting import Forecast, Forecaster
    from firebrick.runtime.tasks.imputation import Imputer
    from firebrick.runtime.tasks.series import Series
    from firebrick.runtime.tasks.tables.cells import columns_of
    from firebrick.runtime.tasks.tables.synthesizer import Synthesizer
    from firebrick.runtime.tasks.text.generation import Generation, TextStream
    from firebrick.runtime.tasks.text.generator import TextGenerator
    from firebrick.tools.backend.stats import backend_stats
    from firebrick.tools.build import build
    from firebrick.tools.interchange import to_mlir, to_onnx
    from firebrick.tools.jit.jitted import jit
    from firebrick.tools.verification.verify import verify
    from firebrick.tools.write_back import write_back

__version__ = "0.1.0"

__all__ = [
    "AnomalyDetector",
    "ArgumentError",
    "BrickError",
    "BuildError",
    "DeviceError",
    "Diffuser",
    "Evaluation",
    "FileError",
    "FirebrickError",
    "Forecast",
    "Forecaster",
    "Generation",
    "Gradients",
    "Imputer",
    "IndexRangeError",
    "InputError",
    "MemoryLimitError",
    "MemoryPlan",
    "Method",
    "MissingExtraError",
    "Model",
    "Objective",
    "Privacy",
    "RankError",
    "Recipe",
    "Report",
    "Series",
    "ShapeError",
    "Shapes",
    "SpillError",
    "StateError",
    "Step",
    "Synthesizer",
    "TextGenerator",
    "TextStream",
    "Trainer",
    "UnsupportedError",
    "VerificationError",
    "backend_stats",
    "build",
    "columns_of",
    "from_huggingface",
    "jit",
    "load",
    "models",
    "register_decomposition",
    "scan",
    "to_mlir",
    "to_onnx",
    "verify",
    "write_back",
]

# Most programs need none of the tasks, so these resolve on first use.
_TASKS = {
    "AnomalyDetector": "runtime.tasks.anomalies",
    "Diffuser": "runtime.tasks.diffusion",
    "Forecast": "runtime.tasks.forecasting",
    "Forecaster": "runtime.tasks.forecasting",
    "Generation": "runtime.tasks.text.generation",
    "Imputer": "runtime.tasks.imputation",
    "Series": "runtime.tasks.series",
    "Synthesizer": "runtime.tasks.tables.synthesizer",
    "TextGenerator": "runtime.tasks.text.generator",
    "TextStream": "runtime.tasks.text.generation",
    "columns_of": "runtime.tasks.tables.cells",
}
# These import torch or the compiler, so they too resolve on first use.
_BUILD_SIDE = {
    "Method": "export.recipe",
    "Objective": "export.recipe",
    "Recipe": "export.recipe",
    "Shapes": "export.recipe",
    "backend_stats": "tools.backend.stats",
    "build": "tools.build",
    "from_huggingface": "export.frontends.huggingface.recipes",
    "register_decomposition": "export.decompositions.table",
    "scan": "export.loops.scan",
    "to_mlir": "tools.interchange",
    "to_onnx": "tools.interchange",
    "jit": "tools.jit.jitted",
    "write_back": "tools.write_back",
    "verify": "tools.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name in _TASKS:
        return getattr(import_module(f"firebrick.{_TASKS[name]}"), name)
    if name not in _BUILD_SIDE:
        raise AttributeError(f"module 'firebrick' has no attribute {name!r}")
    with needs_build_extra(f"firebrick.{name}"):
        return getattr(import_module(f"firebrick.{_BUILD_SIDE[name]}"), name)


def __dir__() -> list[str]:
    # help() reads every listed name, so it would fail on those that need an absent torch.
    return sorted({*globals(), *_TASKS, *(_BUILD_SIDE if find_spec("torch") else ())})
