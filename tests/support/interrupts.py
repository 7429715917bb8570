"""Interrupts a model's calls at random moments, and compares it with one that is left alone.

python interrupts.py BRICK COUNT OPTIONS prints what became of the interrupted calls. It runs in a
process of its own, which a hang ends.
"""

import faulthandler
import json
import random
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import firebrick
from firebrick.runtime.model import brick_of

X, Y = np.random.default_rng(0).normal(size=(2, 256, 16)).astype("f4")


def change_the_limit(model):
    model.memory.limit ^= 1


CALLS = {
    "train_step": lambda model: model.train_step(X, Y),
    "accumulate": lambda model: model.accumulate(Y, X),
    "apply_gradients": lambda model: model.apply_gradients(0.5),
    "zero_grad": lambda model: model.zero_grad(),
    "gradients": lambda model: model.gradients(X, Y),
    "predict": lambda model: model.predict(X),
    "method": lambda model: model.methods["count"](X[0]),
    "load_state_dict": lambda model: model.load_state_dict(
        {key: 0.99 * array for key, array in model.state_dict().items()}
    ),
    "reset_optimizer": lambda model: model.reset_optimizer(),
    "clone": lambda model: model.clone().close(),
    "limit": change_the_limit,
}
WEIGHTS = {name: {"train_step": 12, "accumulate": 3}.get(name, 1) for name in CALLS}


def whole_state(model):
    """All that a saved brick would hold: tensors, moments, waiting gradients and counters."""
    rungs = model.memory.rungs  # this takes the locks of the model and of its budget
    brick = brick_of(model)
    stores = dict(enumerate(brick.buckets)) | brick.moments
    data = {k: b"".join(piece.tobytes() for _, piece in s.pieces()) for k, s in stores.items()}
    return data, brick.manifest["progress"], rungs


def exposed(call, model, delay, interval):
    signal.setitimer(signal.ITIMER_REAL, delay, interval)
    call(model)


def interrupt(number, frame):
    if any(each.f_code is exposed.__code__ for each, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt


def is_interrupted(call, model, delay, interval):
    try:
        exposed(call, model, delay, interval)
    except KeyboardInterrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return False


def main(path, count, options):
    model, twin = (firebrick.load(path, threads=2, **options) for _ in range(2))
    reach, outcomes, chance = {}, Counter(), random.Random(0)
    for name in ["accumulate", *CALLS] * 2:
        CALLS[name](twin)
        start = time.process_time()
        CALLS[name](model)
        reach[name] = 2 * (time.process_time() - start) + 1e-5
    # With no room for a second workspace, a call would wait for ever for one that was lost.
    model.memory.limit = twin.memory.limit = model.memory.planned_peak + 64
    before, other_thread = whole_state(twin), ThreadPoolExecutor(1)
    while outcomes.total() < count:
        faulthandler.dump_traceback_later(60, exit=True)
        (name,) = chance.choices(list(WEIGHTS), WEIGHTS.values())
        if name == "apply_gradients" and "accumulated" not in before[1]["trainers"]["train"]:
            continue
        # One time in four, Ctrl-C is held down.
        delay, interval = chance.uniform(1e-6, reach[name]), chance.choice([0, 0, 0, 2e-4])
        was_interrupted = is_interrupted(CALLS[name], model, delay, interval)
        # A quarter of the calls end first, which shows that interrupts reach to the very end.
        reach[name] *= 1.08 if was_interrupted else 0.8
        found = other_thread.submit(whole_state, model).result()
        has_changed = found != before
        if has_changed or not was_interrupted:
            CALLS[name](twin)
            before = whole_state(twin)
            assert found == before, f"{name} was left half done"
        if was_interrupted:
            outcomes["done" if has_changed else "not done"] += 1
    assert np.array_equal(model.predict(X), twin.predict(X))
    print(json.dumps(outcomes))


def report_all_but_interrupts(unraisable):
    """Python drops an interrupt that comes during a finaliser."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The .*-moments rung")
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = report_all_but_interrupts
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
