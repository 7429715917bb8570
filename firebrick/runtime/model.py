"""A loaded brick."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, Self

import numpy as np

from firebrick.runtime.batching import predict_rows
from firebrick.runtime.brick import (
    Brick,
    module_name,
    read_brick,
    read_state,
    write_brick,
    write_state,
)
from firebrick.runtime.device import Executor
from firebrick.runtime.entry import Entry
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.files import PathLike
from firebrick.runtime.goldens import check_goldens, without_stale_goldens
from firebrick.runtime.machine import best_module, usable_cores
from firebrick.runtime.manifest import Manifest, Progress
from firebrick.runtime.report import Report
from firebrick.runtime.session import Session, entries, run_uninterrupted
from firebrick.runtime.state import State
from firebrick.runtime.training import (
    Evaluation,
    Gradients,
    Step,
    Trainer,
    has_accumulated,
    progress_of,
    resume,
)

MAX_THREADS = 64


def load(
    path: PathLike,
    *,
    device: str = "cpu",
    threads: int | None = None,
    seed: int | None = None,
    state: PathLike | None = None,
) -> "Model":
    """Open a brick. It holds native code, so load only bricks that you trust.

    `threads` defaults to the cores that this process may use, and `seed` to the saved one.
    `state` is a file from `Model.save_state`.
    """
    if device != "cpu":
        raise InputError(f"device is {device!r}; Firebrick runs on 'cpu'.")
    threads = min(usable_cores(), MAX_THREADS) if threads is None else threads
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; it must be an integer from 1 to {MAX_THREADS}.")
    if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**63):
        raise InputError(f"seed is {seed!r}; it must be an integer from 0 to 2**63 - 1.")
    brick = read_brick(path)
    built, installed = brick.manifest["iree_version"], version("iree-base-runtime")
    if built != installed:
        raise BrickError(f"{path} was built for IREE {built}, but this is {installed}. Rebuild it.")
    model = Model(brick, threads)
    if state is not None:
        model._load_state_file(state)
    if seed is not None:
        model._session.seed = int(seed)
    return model


class Model:
    """Serves and trains a brick. It serialises its calls; clones run in parallel."""

    methods: dict[str, Callable[..., Any]]
    objectives: dict[str, Trainer]
    metadata: dict[str, Any]
    """Any JSON of the caller's, which is saved and cloned with the model."""

    def __init__(self, brick: Brick, threads: int) -> None:
        self._manifest = manifest = brick.manifest
        self._attachments = brick.attachments
        code = brick.attachments[module_name(best_module(manifest["modules"])["target"])].data
        self._session = session = Session(State(brick), Executor(code, threads))
        self._predict = manifest["predict"] and Entry(session, "predict", manifest["predict"])
        self.methods = {
            name: partial(_call_method, session, Entry(session, f"method {name}", spec))
            for name, spec in manifest["methods"].items()
        }
        self.objectives = {
            name: Trainer(session, name, spec) for name, spec in manifest["objectives"].items()
        }
        self._resume(manifest["progress"])

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's output in eval mode, as arrays that the caller owns. Changes nothing."""
        with self._session:
            if not self._predict:
                raise BrickError("This brick has no predict. Build it with Recipe(inputs=...).")
            if (axis := self._predict.spec["batch_axis"]) is not None:
                return predict_rows(self._predict, axis, args, kwargs)
            program, arrays = self._predict.match(args, kwargs)
            program.run(arrays, 0)
            return program.result()

    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        """See `Trainer`, for this and the other calls on a brick's only objective."""
        return self._trainer().train_step(*args, **kwargs)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        return self._trainer().accumulate(*args, **kwargs)

    def apply_gradients(self, *, scale: float = 1.0) -> Step:
        return self._trainer().apply_gradients(scale=scale)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        return self._trainer().gradients(*args, **kwargs)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        return self._trainer().evaluate(*args, **kwargs)

    def zero_grad(self) -> None:
        for trainer in self.objectives.values():
            trainer.zero_grad()

    def reset_optimizer(self) -> None:
        for trainer in self.objectives.values():
            trainer.reset_optimizer()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._trainer().param_groups

    @property
    def step_count(self) -> int:
        return self._trainer().step_count

    def state_dict(self) -> dict[str, np.ndarray]:
        """Read-only snapshots, under torch's names and in its shapes."""
        with self._session:
            return self._session.state.snapshot()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Set weights and buffers, all or nothing. Accumulated gradients go; moments stay."""
        with self._session:
            self._session.state.load_state_dict(state, strict)
            self.zero_grad()

    def clone(self) -> "Model":
        """An independent model that shares this one's memory until either writes."""
        with self._session:
            self._session.state.generation += 1
            twin = Model(self._brick("clone"), self._session.executor.threads)
            twin._session.state.overwritten |= self._session.state.overwritten
            return twin

    def save(self, path: PathLike) -> None:
        """Write a whole brick, from which training resumes bit for bit."""
        with self._session:
            write_brick(path, without_stale_goldens(self._brick("saved brick")))

    def save_state(self, path: PathLike) -> None:
        """Write only what changes, by name, for `load(brick, state=path)`."""
        state = self._session.state
        with self._session:
            changing = _changing_spans(self._manifest)
            tensors = {
                name: state.tensor(name)
                for name, (index, _) in state.places.items()
                if index in changing or name in state.overwritten
            }
            write_state(path, tensors | state.named_moments(), self._progress("state file"))

    def check(self) -> Report:
        """Run the brick's examples here, and compare with eager torch's stored results."""
        return check_goldens(self)

    def close(self) -> None:
        """Give up the model's memory now. Arrays that it returned stay valid."""
        with self._session.lock:
            if not self._session.closed:
                self._session.close()
                self._predict, self._attachments = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _trainer(self) -> Trainer:
        if len(self.objectives) == 1:
            return next(iter(self.objectives.values()))
        if not self.objectives:
            raise BrickError("This brick cannot train. Build it with Recipe(train=Objective(...)).")
        raise InputError(
            f"This brick has the objectives {list(self.objectives)}; "
            "choose one with model.objectives[name]."
        )

    def _brick(self, destination: str) -> Brick:
        state = self._session.state
        manifest: Manifest = {**self._manifest, "progress": self._progress(destination)}
        spans = [state.memories[index] for index in range(len(state.spans))]
        return Brick(manifest, spans, state.moments(), self._attachments)

    def _progress(self, destination: str) -> Progress:
        if any(map(has_accumulated, self.objectives.values())):
            warnings.warn(
                f"The {destination} leaves out the gradients accumulated since the last update.",
                stacklevel=2,
            )
        return {
            "seed": self._session.seed,
            "counter": self._session.counter,
            "trainers": {name: progress_of(trainer) for name, trainer in self.objectives.items()},
            "metadata": copy.deepcopy(self.metadata),
        }

    def _resume(self, progress: Progress) -> None:
        self._session.seed, self._session.counter = progress["seed"], progress["counter"]
        self.metadata = copy.deepcopy(progress["metadata"])
        for name, trainer in self.objectives.items():
            resume(trainer, progress["trainers"][name])

    def _load_state_file(self, path: PathLike) -> None:
        tensors, progress = read_state(path)
        if (saved := _group_layout(progress)) != (ours := _group_layout(self._progress(""))):
            raise StateError(
                f"{path} was saved with the optimizers {saved}; this brick has {ours}. To take "
                "only its weights, give them to load_state_dict(..., strict=False)."
            )
        self._session.state.load_named(tensors)
        self._resume(progress)


def session_of(model: Model) -> Session:
    """For Firebrick's own tools."""
    return model._session


def _call_method(session: Session, entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
    with session:
        program, arrays = entry.match(args, kwargs)
        if session.state.staged.keys() & program.spec["writes"]:
            raise StateError(
                f"{entry.name} writes buffers that accumulated batches have yet to write; "
                "call apply_gradients or zero_grad first."
            )
        program.run(arrays, session.counter + 1)
        result = program.result()
        run_uninterrupted([*program.commit(), (setattr, session, "counter", session.counter + 1)])
        return result


def _changing_spans(manifest: Manifest) -> set[int]:
    programs = [program for entry in entries(manifest).values() for program in entry["programs"]]
    return {index for program in programs for index in program["writes"] + program["gradients"]}


def _group_layout(progress: Progress) -> dict[str, list[str]]:
    """Enough of each objective's optimizer to tell whether another's state suits it."""
    telling = {"betas": "Adam", "dampening": "SGD", "centered": "RMSprop"}
    return {
        name: [
            f"{kind} of {len(group['params'])} tensors"
            for group in trainer["param_groups"]
            for key, kind in telling.items()
            if key in group
        ]
        for name, trainer in progress["trainers"].items()
    }
