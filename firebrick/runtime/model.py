"""A loaded brick: its public calls, and how it is cloned, saved and resumed."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.adapters import BaseWeights, adapter_account, write_adapter
from firebrick.runtime.devices.choice import choose_device
from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.execution.rows import Rows, predict_rows
from firebrick.runtime.execution.signatures import Match, Signatures
from firebrick.runtime.format.assets import Assets
from firebrick.runtime.format.brick import Brick, MomentKey, write_brick
from firebrick.runtime.format.plans import planned_for
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.goldens import check_goldens, without_stale_goldens
from firebrick.runtime.manifest import Manifest, Progress
from firebrick.runtime.memory.budget import Budget, as_limit
from firebrick.runtime.memory.ladder import CallMode, Choices, Ladder
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.methods import MethodCall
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
from firebrick.runtime.training.control import ControlLayout
from firebrick.runtime.training.distributed import DistributedStepper
from firebrick.runtime.training.dp_sgd import PrivateStepper
from firebrick.runtime.training.objective_state import ObjectiveState
from firebrick.runtime.training.stepper import Stepper, not_private
from firebrick.runtime.training.trainer import Trainer, stepper_of

if TYPE_CHECKING:  # importing it starts MPI
    from firebrick.runtime.training.process_group import ProcessGroup

_PREDICT = CallMode("predict")


class Model:
    """A loaded brick, which serves and trains without torch. Get one from `firebrick.load`.

    Calls mirror the examples that the brick was built with. Arrays may be numpy's or anything with
    DLPack, and are cast to the example's dtype; results are numpy arrays that you own. If an input
    is on the model's GPU, they stay there too, and pass by DLPack. Any thread may call a model,
    which takes one call at a time. Clones run in parallel. `with` closes it.

    The training calls and settings here are those of a brick's only objective, and `Trainer` has
    their details. They raise BrickError if the brick has no objective, and InputError if it has
    several: then use `objectives[name]`. `zero_grad`, `reset_optimizer` and `epsilon` cover all.

    Attributes:
        methods: The recipe's methods by name. Call one with arguments like its example's. What it
            writes to buffers is committed if it succeeds.
        objectives: A `Trainer` for each objective, by name. A recipe's single one is "train".
        memory: The `MemoryPlan`: the rungs in use, the planned peak, and the limit.
        metadata: A dict for any JSON of yours, which is saved and cloned with the model.
    """

    methods: dict[str, Callable[..., Any]]
    objectives: dict[str, Trainer]
    memory: MemoryPlan
    metadata: dict[str, Any]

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
        packs: bool = True,
    ) -> None:
        """For Firebrick's own tools; others call `load`. With no `device`, any that will do."""
        device = device or default_device(brick.manifest["modules"])
        ranks = (process_group.local_rank, process_group.on_this_machine) if process_group else ()
        control = max(
            (ControlLayout(x).bytes for x in brick.manifest["objectives"].values()), default=0
        )
        chosen, sharers = choose_device(brick, device, *ranks, control_bytes=control)
        self._stored = brick.manifest  # with every device's plans
        brick = replace(brick, manifest=planned_for(brick.manifest, device))
        choices = Choices(lossy, rungs, optimizer_in_backward, packs and chosen.packs_weights)
        ladder = Ladder(
            brick,
            choices,
            threads,
            grows=chosen.pages_on_demand,
            workspace_bytes=chosen.workspace_bytes,
            code_bytes=chosen.code_bytes,
        )
        limit = chosen.available() // sharers if memory_limit is None else as_limit(memory_limit)
        storages: list[tuple[Key, Storage]] = [*enumerate(brick.buckets), *brick.moments.items()]
        spill = chosen.spill(spill_dir)
        catalogue = Catalogue(brick.manifest, spill, chosen.zeros, grows=chosen.pages_on_demand)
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
        """The part of construction that a clone shares with a model that is loaded."""
        self._session, self._attachments = session, attachments
        self._manifest = described = session.state.manifest
        self._predict = described["predict"] and Signatures(
            "predict", described["predict"], session.budget.device.as_input
        )
        self.memory = MemoryPlan(session)
        self.methods = {
            name: MethodCall(session, self._cache, name, spec)
            for name, spec in described["methods"].items()
        }
        self._steppers = {
            name: _stepper_for(ObjectiveState(session, name, attachments), process_group)
            for name in described["objectives"]
        }
        self.objectives = {name: Trainer(stepper) for name, stepper in self._steppers.items()}
        self._only_stepper = (
            next(iter(self._steppers.values())) if len(self._steppers) == 1 else None
        )
        self._resume(progress)

    @exclusive
    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model in eval mode. Changes nothing, and gives the same bits each time.

        Args:
            *args: Inputs like the recipe's `inputs`. With a `batch_axis`, any number of rows.
            **kwargs: Inputs by name.

        Returns:
            The model's output, nested as in torch, with numpy arrays for its tensors. A dataclass
            comes back as a dict whose keys are attributes too.

        Raises:
            BrickError: The recipe had no `inputs`.
            ArgumentError: The arguments, their nesting or their constants are not those built.
            ShapeError: No program was built for these shapes.
            IndexRangeError: An index computed from the inputs lies outside its tensor.
            MemoryLimitError: No rung of the ladder fits the memory limit.
        """
        if not self._predict:
            raise BrickError("This brick has no predict. Build it with Recipe(inputs=...).")
        signatures, axis = self._predict, self._predict.spec["batch_axis"]
        match = (signatures.match if axis is None else signatures.find)(args, kwargs)
        rank = self._session.placement.rank
        if match and (axis is None or not rank(_PREDICT, match.sizes)):
            return assemble(match.program["result"], self._predicted(match))
        assert axis is not None
        rows = Rows(signatures, axis, args, kwargs)
        return predict_rows(self._predicted, rows, axis, partial(rank, _PREDICT))

    def train_step(self, /, *args: Any, **kwargs: Any) -> Step:
        """Differentiate the loss on one batch, clip the gradient, and update the weights.

        Batches that were accumulated before join this one. If the gradient is not finite, the step
        is skipped. See `Trainer.train_step`.

        Args:
            *args: The batch, nested as the objective's example was.
            **kwargs: The batch's arguments by name.

        Returns:
            The loss before the update, its `aux`, the gradient's norm, and whether it was skipped.

        Raises:
            InputError: The batch does not fit the brick. Nothing has changed.
            StateError: A hyperparameter cannot be used, or 50 steps in a row were skipped.
            MemoryLimitError: No rung of the ladder fits the memory limit.
        """
        stepper = self._only_stepper or stepper_of(self._trainer())
        return self._session.call(stepper.train_step, (args, kwargs), {})

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """Add one batch's gradient to the sum that waits for an update. See `Trainer.accumulate`.

        Args:
            *args: The batch, nested as the objective's example was.
            **kwargs: The batch's arguments by name.

        Returns:
            This batch's loss and `aux`.

        Raises:
            InputError: The batch does not fit the brick.
        """
        return self._trainer().accumulate(*args, **kwargs)

    def apply_gradients(self, scale: float = 1.0) -> Step:
        """Update the weights with the accumulated gradients. See `Trainer.apply_gradients`.

        Args:
            scale: Multiplies the sum before it is clipped. After n batches, 1 / n gives their mean.

        Returns:
            The step. Its loss is `scale` times the summed loss, and its `aux` the last batch's.

        Raises:
            InputError: `scale` is not a finite, positive number.
            StateError: Nothing has been accumulated, or for a reason that `train_step` gives.
        """
        return self._trainer().apply_gradients(scale)

    def gradients(self, /, *args: Any, **kwargs: Any) -> Gradients:
        """Compute a batch's gradients, and change nothing. See `Trainer.gradients`.

        Args:
            *args: The batch, nested as the objective's example was.
            **kwargs: The batch's arguments by name.

        Returns:
            The gradients by parameter name, before `clip_norm`, with their norm, loss and `aux`.

        Raises:
            InputError: The batch does not fit the brick.
        """
        return self._trainer().gradients(*args, **kwargs)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Evaluation:
        """Compute the loss of one batch, with the model in eval mode. Changes nothing.

        Args:
            *args: The batch, nested as the objective's example was.
            **kwargs: The batch's arguments by name.

        Returns:
            The loss and its `aux`.

        Raises:
            InputError: The batch does not fit the brick.
            BrickError: The loss could not be built in eval mode. The message says why.
        """
        return self._trainer().evaluate(*args, **kwargs)

    @exclusive
    def zero_grad(self) -> None:
        """Discard every objective's accumulated gradients, and the buffer writes among them."""
        waiting = [each.objective for each in self._steppers.values() if each.objective.accumulated]
        run_uninterrupted([call for each in waiting for call in each.discarding()])

    @atomic
    def reset_optimizer(self) -> None:
        """Forget every objective's moments, moving average and step counts.

        The hyperparameters stay, and so does the position in a schedule.
        """
        for trainer in self.objectives.values():
            trainer.reset_optimizer()

    @property
    def device(self) -> str:
        """Where the model runs, such as "cpu" or "cuda:0"."""
        return self._session.budget.device.name

    @property
    @exclusive
    def assets(self) -> Mapping[str, bytes]:
        """The recipe's `assets`, such as a tokenizer. Each is read when you ask for it."""
        return Assets(self._attachments)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizer's hyperparameters. Change them in place: `param_groups[0]["lr"] = 1e-4`."""
        return self._trainer().param_groups

    @property
    def clip_norm(self) -> float | None:
        """The norm down to which a larger gradient is scaled, or None. You may set it."""
        return self._trainer().clip_norm

    @clip_norm.setter
    def clip_norm(self, limit: float | None) -> None:
        self._trainer().clip_norm = limit

    @property
    def average_decay(self) -> float | None:
        """The decay of the weights' moving average, or None. See `Trainer.average_decay`."""
        return self._trainer().average_decay

    @average_decay.setter
    def average_decay(self, decay: float) -> None:
        self._trainer().average_decay = decay

    @property
    def step_count(self) -> int:
        """The number of updates applied so far. Skipped steps do not count."""
        return self._trainer().step_count

    @property
    def is_scheduled(self) -> bool:
        """Whether the brick's schedule will set the hyperparameters after the next update."""
        return self._trainer().is_scheduled

    @property
    def schedule_step(self) -> int | None:
        """The position in the brick's schedule, or None. Set it to move, or to None to end it."""
        return self._trainer().schedule_step

    @schedule_step.setter
    def schedule_step(self, step: int | None) -> None:
        self._trainer().schedule_step = step

    @property
    def privacy(self) -> Privacy | None:
        """DP-SGD's settings, or None if training is not private. You may assign new ones."""
        return self._trainer().privacy

    @privacy.setter
    def privacy(self, new: Privacy) -> None:
        self._trainer().privacy = new

    def epsilon(self, delta: float) -> float:
        """Work out the privacy budget that all of the private objectives have spent together.

        It covers every step that has reached these weights, also before they were saved or cloned.

        Args:
            delta: The chance with which the guarantee may fail, between 0 and 1.

        Returns:
            An upper bound on epsilon. It is infinite if data has reached the model without noise.

        Raises:
            BrickError: No objective was built with `privacy`.
            InputError: `delta` is out of range.
            MissingExtraError: The `privacy` extra is not installed.
        """
        if not any(trainer.privacy for trainer in self.objectives.values()):
            raise not_private()
        return self._session.account.epsilon(delta)

    @property
    def loss_scale(self) -> float:
        """The factor on a float16 loss; 1 at any other precision. See `Trainer.loss_scale`."""
        return self._trainer().loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._trainer().loss_scale = value

    @exclusive
    def state_dict(self) -> dict[str, np.ndarray]:
        """Copy the weights and buffers. For a model too large to copy, use `state_chunks`.

        Returns:
            Read-only arrays, under torch's keys and in its shapes. Tied tensors share one array.
        """
        return labelled(self._session.state.snapshot(), self._session.account)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Set weights and buffers, all or nothing. Accumulated gradients go, and moments stay.

        Args:
            state: Arrays or tensors under torch's keys. One key of a tied tensor is enough.
            strict: Whether a missing or an unexpected key is an error.

        Raises:
            StateError: The keys or the shapes do not fit, or tied tensors differ.
            InputError: `state` is not a mapping, or a value cannot be cast to its tensor's dtype.
        """
        edit = self._session.edit()
        put_state_dict(edit, state, strict)
        self._commit(edit, account_of(state.values()))

    @atomic
    def state_chunks(self) -> Iterator[Chunk]:
        """Read the weights and buffers a piece at a time, as they are at this call.

        Returns:
            An iterator of (name, flat offset, 1-D array), in `state_dict`'s order. Each array is a
            copy of at most 8 MiB. A tied tensor comes once, under its first name.
        """
        snapshot = self._session.state.clone()
        self._session.budget.join(snapshot)
        return labelled_chunks(snapshot.chunks(), self._session.account)

    def set_state_chunks(self, chunks: Iterable[Chunk], strict: bool = True) -> None:
        """Set weights and buffers a piece at a time, and otherwise as `load_state_dict` does.

        Args:
            chunks: Triples as `state_chunks` gives them, of any length and in any order.
            strict: Whether they must cover every element. If not, the others keep their values.

        Raises:
            StateError: A chunk has an unknown name, lies outside its tensor or overlaps another;
                there are no chunks; or `strict` finds elements missing. Nothing has changed.
        """
        edit, found = self._session.edit(), Account()
        put_chunks(edit, noting_accounts(chunks, found), strict)
        self._commit(edit, found)

    def clone(self) -> "Model":
        """Make an independent model, with this one's weights, optimizer and accumulated batches.

        The two share their memory until either writes to it, and share one memory limit.

        Returns:
            The new model. Either may be closed first. Under MPI, it trains alone.

        Raises:
            StateError: Under MPI, batches have been accumulated and not yet applied.
        """
        return self._clone(with_accumulated=True)

    @atomic
    def averaged(self) -> "Model":
        """Make a clone whose weights are their moving average as it is now.

        Returns:
            The new model, with its optimizers reset. Before any step, its weights are this one's.

        Raises:
            BrickError: No objective was built with `average_decay`.
        """
        require_average(self._manifest)
        twin = self._clone(with_accumulated=False)
        adopt_averages(session_of(twin).state)
        twin.reset_optimizer()
        return twin

    @exclusive
    def save(self, path: PathLike) -> None:
        """Write a whole brick, from which training resumes bit for bit.

        It keeps its goldens only if the weights and buffers are still those that it was built with.

        Args:
            path: The file, which is replaced atomically. It may be the one that was loaded.

        Raises:
            FileError: The file cannot be written. One that was there is unchanged.
            StateError: Under MPI, batches have been accumulated and not yet applied.
        """
        brick = without_stale_goldens(self._brick())
        write_brick(path, self._cache.saved_brick(brick))

    @exclusive
    def save_state(self, path: PathLike) -> None:
        """Write only what has changed or can change, for `load(brick, state=path)`.

        That leaves out the code and the frozen weights, which the brick must supply.

        Args:
            path: The safetensors file, which is replaced atomically.

        Raises:
            FileError: The file cannot be written. One that was there is unchanged.
            StateError: Under MPI, batches have been accumulated and not yet applied.
        """
        progress = self._cache.saved_progress(self._progress())
        ladder, pending = self._session.budget.ladder, self._pending()
        write_state(path, self._session.state, ladder.written | ladder.trained, pending, progress)

    @exclusive
    def save_adapter(self, folder: PathLike) -> None:
        """Write the adapter of a model that peft had wrapped, as peft's `save_pretrained` does.

        Args:
            folder: Gets adapter_config.json and adapter_model.safetensors. It is made if need be.

        Raises:
            BrickError: The brick has no adapter, or changes tensors that one would leave out.
        """
        write_adapter(folder, self._brick().manifest, self._session.state.tensor)

    @atomic
    def load_adapter(self, folder: PathLike) -> None:
        """Swap in another adapter, all or nothing. Accumulated gradients go, and moments stay.

        Whatever the last adapter changed in the base model is put back.

        Args:
            folder: One that peft or `save_adapter` wrote, with the built adapter's settings.

        Raises:
            BrickError: The brick has no adapter.
            StateError: The folder's config cannot be read, or the adapter does not fit the brick.
        """
        edit = self._session.edit()
        base = self._base.put_adapter(edit, folder)
        self._commit(edit, adapter_account(folder))
        self._base = base

    def check(self) -> Report:
        """Run the brick's goldens on this machine, without torch. Changes nothing.

        Goldens are made-up batches, stored with eager torch's results on them.

        Returns:
            The comparisons. A mismatch does not raise, so look at the report's `ok`.

        Raises:
            BrickError: The brick has no goldens.
            StateError: The weights or buffers have changed since the brick was loaded.
        """
        with self._clone(with_accumulated=False) as twin:
            session = session_of(twin)
            session.seed = session.counter = 0
            return check_goldens(brick_of(twin), twin, tf32=uses_tf32(twin))

    def close(self) -> None:
        """Wait for any running call, and give up the model's memory.

        Later calls raise StateError. Clones, and arrays that the model returned, stay valid.
        """
        self._session.close()
        self._predict, self._attachments, self._cache.empty = None, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _predicted(self, match: Match, counter: int = 0) -> list[np.ndarray]:
        program, arrays, sizes = match
        return self._session.run(_PREDICT, sizes, self._outputs, program, arrays, counter)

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
        """Swaps in an edit's tensors. `account` is what their values have cost in privacy."""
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
        twin._stored = self._stored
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
        described: Manifest = {**self._stored, "progress": self._progress()}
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
    return model._session


def cache_of(model: Model) -> Cache:
    """What is known of the methods' cache, for Firebrick's own tasks."""
    return model._cache


def uses_tf32(model: Model) -> bool:
    """Whether its matmuls round to TF32 where it runs, for Firebrick's own checks."""
    return session_of(model).budget.device.tf32


def poison_arenas(model: Model) -> None:
    """From now on, fill the arena with NaN before each run of this model and of its clones.

    For Firebrick's own tools: a kernel that reads past a call's sizes then spoils the result.
    """
    budget = model._session.budget
    with budget.lock:
        budget.poisons = True
        budget.trim()


def brick_of(model: Model) -> Brick:
    """What `save` would write, for Firebrick's own tools. It shares the model's memory."""
    return model._brick()


def _stepper_for(objective: ObjectiveState, process_group: "ProcessGroup | None") -> Stepper:
    if "privacy" not in objective.spec:
        return DistributedStepper(objective, process_group) if process_group else Stepper(objective)
    if process_group:
        raise InputError(
            f"The objective {objective.name} has privacy, and cannot train on several ranks."
        )
    return PrivateStepper(objective)
