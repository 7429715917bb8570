"""What each rank of tests/runtime/test_distributed.py runs, without torch: `ranks.py SCENE`."""

import hashlib
import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from mpi4py import MPI

import firebrick
from firebrick.runtime.errors import SpillError
from firebrick.runtime.training.optimizer import Optimizer
from firebrick.tools.cli import loop, main

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


def load(name, **options):
    return firebrick.load(f"{name}.brick", communicator=WORLD, **options)


def batch(name, number):
    """This rank's rows."""
    return [np.split(each[number], WORLD.size)[RANK] for each in np.load(f"{name}.npz").values()]


def fingerprint(model):
    return hashlib.sha256(b"".join(a.tobytes() for a in model.state_dict().values())).hexdigest()


def error_of(call, *arguments):
    try:
        call(*arguments)
    except firebrick.FirebrickError as error:
        return f"{type(error).__name__}: {error}"


def tagging(**options):
    model = load("tagger", **options)
    steps = [model.train_step(*batch("tagger", number)) for number in range(2)]
    for number in (2, 3):
        model.accumulate(*batch("tagger", number))
    steps.append(model.apply_gradients(scale=0.5))
    return [[step.loss, step.grad_norm] for step in steps], model


def recovering():
    """Whether a model whose calls failed between its batches ends like one whose calls did not."""
    model, untouched, (x, y) = load("noisy"), load("noisy"), batch("noisy", 0)
    for each in (model, untouched):
        each.accumulate(x, y)
    errors = [error_of(call, x, y + 9 * RANK) for call in (model.accumulate, model.train_step)]
    errors.append(error_of(model.apply_gradients, -1 if RANK else 1))
    with mock.patch.object(Optimizer, "update", side_effect=SpillError) if RANK else nullcontext():
        errors += [error_of(model.train_step, x, y), error_of(model.apply_gradients)]
    for each in (model, untouched):
        each.apply_gradients()
        each.train_step(x, y)
    return all(errors) and fingerprint(model) == fingerprint(untouched)


def everything():
    found = {"threads": load("noisy")._session.budget.threads}
    found["steps"], model = tagging()
    model.save(f"tagged{RANK}.brick")
    tagging(rungs=["page"] if RANK else ["micro-batch"])[1].save(f"lean{RANK}.brick")

    tokens, tags = batch("tagger", 0)
    before = fingerprint(model)
    found["bad index"] = error_of(model.train_step, tokens + 1000 * RANK, tags)
    found["bad shape"] = error_of(model.train_step, tokens[RANK:], tags)
    model.param_groups[0]["lr"] = 0.1 * RANK
    found["other rate"] = error_of(model.train_step, tokens, tags)
    found["unchanged"] = fingerprint(model) == before
    model.param_groups[0]["lr"] = np.float32(0.125) if RANK else 0.125
    found["recovered"] = error_of(model.train_step, tokens, tags)
    if RANK:
        model.load_state_dict({"head.bias": np.ones(97)}, strict=False)
    found["other weights"] = error_of(model.train_step, tokens, tags)

    model, (x, y) = load("noisy"), batch("noisy", 0)
    before = fingerprint(model)
    found["skipped"] = model.train_step(x * (np.nan if RANK else 1), y).skipped
    found["skipped"] &= fingerprint(model) == before
    model.train_step(x, y)
    found["noisy"] = fingerprint(model)
    found["recovering"] = recovering()
    found["masks"] = load("masked").train_step(np.ones((4, 16))).aux.tolist()
    model.accumulate(x, y)
    found["other call"] = error_of(
        lambda: model.accumulate(x, y) if RANK else model.apply_gradients()
    )
    Path(f"found{RANK}.json").write_text(json.dumps(found))


def ragged():
    """The ranks' batches differ in size, and so do the rungs that their limit leaves them."""
    model, found = load("free", memory_limit="6MB"), []
    batches = list(np.load(f"free{RANK}.npz").values())
    for tokens, tags in zip(batches[::2], batches[1::2], strict=True):
        step = model.train_step(tokens, tags)
        found.append([step.loss, step.grad_norm, model.memory.rungs])
    too_many = np.ones((2, 65 if RANK else 3, 2), int)
    found.append(error_of(model.train_step, *too_many))
    found.append(error_of(model.train_step, *too_many[:, :3]))
    Path(f"ragged{RANK}.json").write_text(json.dumps(found))


def leaving(how):
    model = load("noisy")
    for number in range(3):
        if RANK and number == 2:
            sys.exit() if how == "exit" else 1 / 0
        model.train_step(*batch("noisy", 0))


def signalled(name, *words):
    """The command line, whose second rank gets a signal in its sixth step."""
    step = loop.TrainingLoop._step

    def interrupted(self, *arguments):
        if RANK and self.run.step == 5:
            os.kill(os.getpid(), signal.Signals[name])
        step(self, *arguments)

    loop.TrainingLoop._step = interrupted
    sys.exit(main(words))


globals()[sys.argv[1]](*sys.argv[2:])
