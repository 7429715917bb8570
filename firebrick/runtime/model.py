"""A loaded brick."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.adapters import BaseWeights, adapter_account, write_adapter
from firebrick.runtime.devices.choice import choose_device
from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.execution.signatures import Signatures, predict_rows
from firebrick.runtime.format.brick import Brick, MomentKey, write_brick
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.goldens import check_goldens, without_stale_goldens
from firebrick.runtime.manifest import Manifest, Progress
from firebrick.runtime.memory.budget import Budget, as_limit
from firebrick.runtime.memory.ladder import CallMode, Choices, Ladder
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.monitor import atomic, exclusive
from firebrick.runtime.privacy.account import Account, account_in
from firebrick.runtime.privacy.accountant import Privacy
from firebrick.runtime.privacy.provenance import (
    account_of,
    labelled,
    labelled_chunks,
    noting_accounts,
)
from firebrick.runtime.report import Report
from firebrick.runtime.results import Evaluation, Gradients, Step
from firebrick.runtime.session import MemoryPlan, Session
from firebrick.runtime.state.caches import Cache
from firebrick.runtime.state.edits import Edit, put_chunks, put_state_dict
from firebrick.runtime.state.state import Catalogue, Chunk, Key, State
from firebrick.runtime.state.state_files import StateFile, write_state
from firebrick.runtime.system.detect import default_device
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.accumulation import restage
from firebrick.runtime.training.averaging import adopt_averages, require_average
from firebrick.runtime.training.distributed import DistributedStepper
from firebrick.runtime.training.dp_sgd import PrivateStepper
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.stepper import Stepper, not_private
from firebrick.runtime.training.trainer import Trainer

if TYPE_CHECKING:  # importing it starts MPI
    from firebrick.runtime.training.process_group import ProcessGroup

_PREDICT = CallMode("predict")


class Model:
    """Serves and trains a brick. It serialises its calls; clones run in parallel."""

    methods: dict[str, Callable[..., Any]]
    objectives: dict[str, Trainer]
    memory: MemoryPlan
    metadata: dict[str, Any]
    """Any JSON of the caller's, which is saved and cloned with the model."""

    def __init__(
        self,
        brick: Brick,
        threads: int,
        *,
        device: str | None = None,
        memory_limit: int | str | None = None,
        lossy: bool | None = None,
        rungs: Sequence[str] | None = None,
        spill_dir: PathLike | None = None,
        optimizer_in_backward: str | None = None,
        process_group: "ProcessGroup | None" = None,
        state_file: PathLike | None = None,
    ) -> None:
        """For Firebrick's own tools; others call `load`. With no `device`, any that will do."""
        device = device or default_device(brick.manifest["modules"])
        chosen, sharers = choose_device(brick, device, process_group)
        ladder = Ladder(brick, Choices(lossy, rungs, optimizer_in_backward), threads)
        limit = chosen.available() // sharers if memory_limit is None else as_limit(memory_limit)
        storages: list[tuple[Key, Storage]] = [*enumerate(brick.buckets), *brick.moments.items()]
        spill = chosen.spill(spill_dir)
        catalogue = Catalogue(brick.manifest, spill, chosen.zeros)
        state = State(catalogue, ((key, chosen.adopted(storage)) for key, storage in storages))
        budget = Budget(ladder, limit, spill, chosen, threads)
        self._cache, self._base = Cache.of(brick), BaseWeights(state)
        self._start(
            Session(state, budget), brick.attachments, brick.manifest["progress"], process_group
        )
        self._session.placement.preview()  # raises if no call at all would fit
        if state_file is not None:
            self._load_state_file(state_file)

    def _start(
        self,
        session: Session,
        attachments: dict[str, Storage],
        progress: Progress,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        self._session, self._attachments = session, attachments
        self._manifest = described = session.state.manifest
        self._predict = described["predict"] and Signatures("predict", described["predict"])
        self.memory = MemoryPlan(session)
        self.methods = {
            name: partial(
                _call_method, session, self._cache, name, Signatures(f"method {name}", spec)
            )
            for name, spec in described["methods"].items()
        }
        self._steppers = {
            name: _stepper_for(ObjectiveState(session, name, attachments), process_group)
            for name in described["objectives"]
        }
        self.objectives = {name: Trainer(stepper) for name, stepper in self._steppers.items()}
        self._resume(progress)

    @exclusive
    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's output in eval mode, as arrays that the caller owns. Changes nothing."""
        if not self._predict:
            raise BrickError("This brick has no predict. Build it with Recipe(inputs=...).")
        run = partial(self._session.run, _PREDICT, self._outputs)
        if (axis := self._predict.spec["batch_axis"]) is not None:
            return predict_rows(run, self._predict, axis, args, kwargs)
        program, arrays = self._predict.match(args, kwargs)
        return assemble(program["result"], run(program, arrays))

    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        """See `Trainer`, for this and the other calls on a brick's only objective."""
        return self._trainer().train_step(*args, **kwargs)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        return self._trainer().accumulate(*args, **kwargs)

    def apply_gradients(self, scale: float = 1.0) -> Step:
        return self._trainer().apply_gradients(scale)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        return self._trainer().gradients(*args, **kwargs)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        return self._trainer().evaluate(*args, **kwargs)

    @exclusive
    def zero_grad(self) -> None:
        waiting = [each.objective for each in self._steppers.values() if each.objective.accumulated]
        run_uninterrupted([call for each in waiting for call in each.discarding()])

    @atomic
    def reset_optimizer(self) -> None:
        for trainer in self.objectives.values():
            trainer.reset_optimizer()

    @property
    def device(self) -> str:
        return self._session.budget.device.name

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._trainer().param_groups

    @property
    def clip_norm(self) -> float | None:
        return self._trainer().clip_norm

    @clip_norm.setter
    def clip_norm(self, limit: float | None) -> None:
        self._trainer().clip_norm = limit

    @property
    def average_decay(self) -> float | None:
        return self._trainer().average_decay

    @average_decay.setter
    def average_decay(self, decay: float) -> None:
        self._trainer().average_decay = decay

    @property
    def step_count(self) -> int:
        return self._trainer().step_count

    @property
    def is_scheduled(self) -> bool:
        return self._trainer().is_scheduled

    @property
    def schedule_step(self) -> int | None:
        return self._trainer().schedule_step

    @schedule_step.setter
    def schedule_step(self, step: int | None) -> None:
        self._trainer().schedule_step = step

    @property
    def privacy(self) -> Privacy | None:
        return self._trainer().privacy

    @privacy.setter
    def privacy(self, new: Privacy) -> None:
        self._trainer().privacy = new

    def epsilon(self, delta: float) -> float:
        """The privacy budget that the private objectives have spent, together."""
        if not any(trainer.privacy for trainer in self.objectives.values()):
            raise not_private()
        return self._session.account.epsilon(delta)

    @property
    def loss_scale(self) -> float:
        return self._trainer().loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._trainer().loss_scale = value

    @exclusive
    def state_dict(self) -> dict[str, np.ndarray]:
        """Read-only snapshots, under torch's names and in its shapes."""
        return labelled(self._session.state.snapshot(), self._session.account)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Set weights and buffers, all or nothing. Accumulated gradients go; moments stay."""
        edit = self._session.edit()
        put_state_dict(edit, state, strict)
        self._commit(edit, account_of(state.values()))

    @atomic
    def state_chunks(self) -> Iterator[Chunk]:
        """(name, flat offset, 1-D array) over the state as it is now, in `state_dict`'s order.

        Each array is a copy of at most 8 MiB. A tied tensor comes once, under its first name.
        """
        snapshot = self._session.state.clone()
        self._session.budget.join(snapshot)
        return labelled_chunks(snapshot.chunks(), self._session.account)

    def set_state_chunks(self, chunks: Iterable[Chunk], strict: bool = True) -> None:
        """`load_state_dict` from chunks of any length and order. Unless `strict`, some will do."""
        edit, found = self._session.edit(), Account()
        put_chunks(edit, noting_accounts(chunks, found), strict)
        self._commit(edit, found)

    def clone(self) -> "Model":
        """An independent model that shares this one's memory until either writes."""
        return self._clone(with_accumulated=True)

    @atomic
    def averaged(self) -> "Model":
        """A clone whose weights are their moving average as it is now, with new optimizers."""
        require_average(self._manifest)
        twin = self._clone(with_accumulated=False)
        adopt_averages(session_of(twin).state)
        twin.reset_optimizer()
        return twin

    @exclusive
    def save(self, path: PathLike) -> None:
        """Write a whole brick, from which training resumes bit for bit."""
        brick = without_stale_goldens(self._brick())
        write_brick(path, self._cache.saved_brick(brick))

    @exclusive
    def save_state(self, path: PathLike) -> None:
        """Write only what changes, by name, for `load(brick, state=path)`."""
        progress = self._cache.saved_progress(self._progress())
        ladder, pending = self._session.budget.ladder, self._pending()
        write_state(path, self._session.state, ladder.written | ladder.trained, pending, progress)

    @exclusive
    def save_adapter(self, folder: PathLike) -> None:
        """Write the adapter of a model that peft had wrapped, as peft's save_pretrained does."""
        write_adapter(folder, self._brick().manifest, self._session.state.tensor)

    @atomic
    def load_adapter(self, folder: PathLike) -> None:
        """Swap in the adapter in peft's folder, all or nothing. It needs the built one's settings.

        Whatever the last adapter changed in the base model is put back.
        """
        edit = self._session.edit()
        base = self._base.put_adapter(edit, folder)
        self._commit(edit, adapter_account(folder))
        self._base = base

    def check(self) -> Report:
        """Run the brick's examples here, and compare with eager torch's stored results."""
        with self._clone(with_accumulated=False) as twin:
            session = session_of(twin)
            session.seed = session.counter = 0
            return check_goldens(brick_of(twin), twin)

    def close(self) -> None:
        """Give up the model's memory now. Arrays that it returned stay valid."""
        self._session.close()
        self._predict, self._attachments, self._cache.empty = None, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _outputs(
        self,
        workspace: Workspace,
        program: manifest.Program,
        arrays: Sequence[np.ndarray],
        counter: int = 0,
    ) -> list[np.ndarray]:
        return self._session.execute(workspace, program, arrays, counter).outputs()

    def _trainer(self) -> Trainer:
        if len(self.objectives) == 1:
            return next(iter(self.objectives.values()))
        if not self.objectives:
            raise BrickError("This brick cannot train. Build it with Recipe(train=Objective(...)).")
        raise InputError(
            f"This brick has the objectives {list(self.objectives)}; "
            "choose one with model.objectives[name]."
        )

    @atomic
    def _commit(self, edit: Edit, account: Account) -> None:
        """`account` is what the new values have cost in privacy."""
        edit.commit()
        self._session.account.include(account)
        self._base.adopt(edit.state, edit.names)
        self._session.state.revision += 1
        self.zero_grad()

    @atomic
    def _clone(self, *, with_accumulated: bool) -> "Model":
        pending = self._pending() if with_accumulated else {}
        state = self._session.state.clone()
        state.replace(pending.items())
        twin: Model = Model.__new__(Model)
        twin._cache, twin._base = copy.copy(self._cache), copy.copy(self._base)
        twin._start(Session(state, self._session.budget), self._attachments, self._progress())
        if not with_accumulated:
            twin.zero_grad()
            return twin
        for name, stepper in self._steppers.items():
            # A clone also gets what files leave out: the aux, and a private objective's loss.
            if accumulated := stepper.objective.accumulated:
                aux = copy.deepcopy(accumulated.aux)
                twin._steppers[name].objective.accumulated = replace(accumulated, aux=aux)
        return twin

    def _pending(self) -> dict[MomentKey, Storage]:
        return {key: each for one in self._steppers.values() for key, each in one.pending().items()}

    def _brick(self) -> Brick:
        state = self._session.state
        described: Manifest = {**self._manifest, "progress": self._progress()}
        buckets = [state.storages[index] for index in range(len(state.buckets))]
        moments = state.moments() | self._pending()
        return Brick(described, buckets, moments, self._attachments)

    def _progress(self) -> Progress:
        progress: Progress = {
            "seed": self._session.seed,
            "counter": self._session.counter,
            "trainers": {name: stepper.saved() for name, stepper in self._steppers.items()},
            "metadata": copy.deepcopy(self.metadata),
            "account": self._session.account.saved(),
        }
        return self._base.recorded(self._session.state, progress)

    def _resume(self, progress: Progress) -> None:
        self._session.seed, self._session.counter = progress["seed"], progress["counter"]
        self.metadata = copy.deepcopy(progress["metadata"])
        self._session.account.include(account_in(progress))
        self._cache.resume(progress)
        self._base.resume(self._session.state, progress)
        restage(self._session.state)
        for name, stepper in self._steppers.items():
            stepper.resume(progress["trainers"][name])

    def _load_state_file(self, path: PathLike) -> None:
        file = StateFile(path)
        file.require_same_training(self._progress())
        self.zero_grad()
        file.load(self._session.edit())
        self._resume(file.progress)


def session_of(model: Model) -> Session:
    """The way past the public interface, for Firebrick's own tools."""
    return model._session  # noqa: SLF001


def brick_of(model: Model) -> Brick:
    """What `save` would write, for Firebrick's own tools. It shares the model's memory."""
    return model._brick()  # noqa: SLF001


def _stepper_for(objective: ObjectiveState, process_group: "ProcessGroup | None") -> Stepper:
    if "privacy" not in objective.spec:
        return DistributedStepper(objective, process_group) if process_group else Stepper(objective)
    if process_group:
        raise InputError(
            f"The objective {objective.name} has privacy, and cannot train on several ranks."
        )
    return PrivateStepper(objective)


def _call_method(
    session: Session, cache: Cache, name: str, entry: Signatures, /, *args: Any, **kwargs: Any
) -> Any:
    def call(workspace: Workspace) -> Any:
        bound_program = session.execute(workspace, program, arrays, session.counter + 1)
        result = bound_program.result()
        calls = [session.counting(), *session.commit(bound_program)]
        calls += cache.commit(program, session.state)
        if arrays and not cache.empty.keys() >= set(program["writes"]):
            calls.append((setattr, session.account, "is_open", True))  # inputs reach saved state
        session.change(workspace, calls)
        return result

    def run() -> Any:
        cache.require_current(name, program, arrays, session.state)
        if session.state.staged.keys() & program["writes"]:
            raise StateError(
                f"{entry.name} writes buffers that accumulated batches have yet to write; "
                "call apply_gradients or zero_grad first."
            )
        return session.run(CallMode(entry.name), call)

    program, arrays = entry.match(args, kwargs)
    return session.call(run, (), {})
