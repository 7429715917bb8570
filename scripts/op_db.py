"""Runs torch's op database through the whole pipeline, and compares values and gradients.

    python -m scripts.op_db 'linalg.*' sort --max-samples 3
    python -m scripts.op_db --resume --page docs/reference/ops.md
    python -m scripts.op_db --free all --max-samples 2 --interpret
    python -m tests.support.cuda python -m scripts.op_db --target cuda --max-samples 2

Results are kept for each op, so a run can be stopped and resumed.
"""

import argparse
import contextlib
import fnmatch
import gc
import json
import multiprocessing
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from platformdirs import user_cache_path
from torch.testing._internal import common_methods_invocations as database

import firebrick
from firebrick.compile.pipeline import compile_recipe, plan_recipe
from firebrick.export import export
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.model import Model, session_of
from scripts.op_db_page import DYNAMIC, OUTCOMES, page, summary
from scripts.op_db_samples import Sample
from scripts.op_db_sizes import AXES, FreeSample, interpreted

# Each run of the compiler has a fixed cost, so a module holds at least this many samples.
SAMPLES_PER_MODULE = 120
_MODEL = torch.nn.Identity()


def operators(dtype=torch.float32):
    found = (op for op in database.op_db if dtype in op.supported_dtypes("cpu"))
    # The jiterator's ops run only on CUDA, in eager too.
    return {op.full_name: op for op in found if not op.name.startswith("jiterator")}


def _samples(op, options):
    dtype = getattr(torch, options.dtype)
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    return op.sample_inputs("cpu", dtype, requires_grad=gradients and dtype.is_floating_point)


class Batch:
    """Ops whose samples share one module. Each is lowered alone first, to see if it can be."""

    def __init__(self, options, entries):
        """`entries` gets each sample's exported entry as it is lowered."""
        self._options, self._entries, self.records, self.waiting = options, entries, {}, []

    def add(self, name, op):
        samples = list(_samples(op, self._options))
        count = min(len(samples), self._options.max_samples or len(samples))
        self.records[name] = {"samples": len(samples), "counts": Counter(), "notes": {}}
        for number in range(count):
            index = (2 * number + 1) * len(samples) // (2 * count)
            self._lower(name, index, op, samples[index])

    def finish(self):
        step, compiles = 2 * SAMPLES_PER_MODULE, not self._options.no_compile
        for start in range(0, len(self.waiting) if compiles else 0, step):
            self._run(self.waiting[start : start + step])
        for record in self.records.values():
            record["outcome"] = next((o for o in OUTCOMES if record["counts"][o]), "not run")
        return self.records

    def _lower(self, name, index, op, given):
        try:
            axes = self._options.free
            sample = FreeSample(op, given, axes) if axes else Sample(op, given)
            if axes and not sample.ranges:
                return
            plan_recipe(_recipe([sample]))
            self.waiting.append((name, index, sample))
        except FreeSizeError as error:
            if self._options.verbose:
                traceback.print_exception(error)
            self._note(name, "refused", f"{error.reason}: {sample}")
        except UnsupportedError as error:
            reasons = [line[2:] for line in str(error).splitlines() if line.startswith("- ")]
            self._note(
                name, "dynamic" if name in DYNAMIC else "refused", "\n".join(reasons) or str(error)
            )
        except Exception as error:
            self._crash(name, index, error)

    def _run(self, waiting):
        if self._options.interpret:
            for name, index, sample in waiting:
                self._compare(name, index, sample, partial(self._interpreted, sample))
            return None
        try:
            recipe = _recipe([sample for *_, sample in waiting])
            model = Model(compile_recipe(recipe, [self._options.target]), 1)
        except Exception as error:
            if len(waiting) == 1:
                return self._crash(*waiting[0][:2], error)
            self._run(waiting[: len(waiting) // 2])
            return self._run(waiting[len(waiting) // 2 :])
        for number, (name, index, sample) in enumerate(waiting):
            self._compare(name, index, sample, partial(_called, model, str(number)))

    def _interpreted(self, sample, call):
        (program,) = self._entries[sample].programs
        results, count = interpreted(program, call.inputs, 0), len(call.eager(0)[0])
        return (results[:count], results[count:]), 0

    def _compare(self, name, index, sample, run):
        """`run` gives a call's results, and the counter that its random draws had."""
        try:
            misses = ((call.miss(*run(call)), call) for call in sample.calls())
            miss, call = next((pair for pair in misses if pair[0]), (None, sample))
            self._note(name, "wrong" if miss else "pass", f"#{index} {miss}: {call}")
        except Exception as error:
            self._crash(name, index, error)

    def _crash(self, name, index, error):
        if self._options.verbose:
            traceback.print_exception(error)
        self._note(name, "crash", f"#{index} {type(error).__name__}: {str(error)[:400]}")

    def _note(self, name, outcome, note):
        self.records[name]["counts"][outcome] += 1
        if outcome != "pass":
            notes = self.records[name]["notes"].setdefault(outcome, [])
            notes += [note] if note not in notes and len(notes) < 3 else []


def _called(model, method, call):
    return model.methods[method](*call.inputs), session_of(model).counter


def _recipe(samples):
    methods = {
        str(number): firebrick.Method(each, each.inputs, dynamic_shapes=each.dynamic_shapes)
        for number, each in enumerate(samples)
    }
    return firebrick.Recipe(_MODEL, methods=methods)


def _work(names, options, alone, pipe):
    """Announces each op before it starts, so that a crash of the process has an address."""
    ops, entries, traces = operators(getattr(torch, options.dtype)), {}, {}
    if options.free:
        torch.set_num_threads(1)  # a resized sample repeats its indices, on which threads race
    export_entry = export._Exporter.entry

    def export_once(exporter, calls, diagnostics, **settings):
        exporter._traces = traces
        if (sample := calls[0].function) not in entries:
            entries[sample] = export_entry(exporter, calls, diagnostics, **settings)
        return entries[sample]

    with (
        mock.patch.object(export._Exporter, "entry", export_once),
        # The database seeds torch around random ops; here both sides draw from one key instead.
        mock.patch.object(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)),
        warnings.catch_warnings(action="ignore"),
    ):
        batch = Batch(options, entries)
        for name in names:
            pipe.send(name)
            batch.add(name, ops[name])
            if len(batch.waiting) >= SAMPLES_PER_MODULE or name == names[-1] or name in alone:
                pipe.send(batch.finish())
                batch = Batch(options, entries)
                entries.clear()
                if len(traces) > 5000:
                    traces.clear()
                gc.collect()


def run(names, options):
    """Yields (name, record). The work is done in a child, which is replaced if it dies."""
    left, alone, context = list(names), set(), multiprocessing.get_context("fork")
    # Tracing makes many objects, and every collection would walk all of torch's as well.
    gc.freeze()
    while left:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(left, options, alone, sender), daemon=True)
        child.start()
        sender.close()
        started = []
        with contextlib.suppress(EOFError):
            while True:
                if isinstance(message := receiver.recv(), str):
                    started.append(message)
                else:
                    yield from message.items()
                    left, started = left[len(started) :], []
        child.join()
        alone.update(started)
        if len(started) == 1:
            notes = {"crash": [f"the process ended with code {child.exitcode}"]}
            yield left.pop(0), {"outcome": "crash", "samples": 0, "counts": {}, "notes": notes}
        elif left and not started:
            raise RuntimeError(f"The worker ended with code {child.exitcode} before any op.")


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="op names, with * and ?")
    parser.add_argument("--max-samples", type=int, help="this many of each op's, evenly spread")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--no-compile", action="store_true", help="only find what is refused")
    parser.add_argument("--free", choices=AXES, help="free these axes, and try several sizes")
    parser.add_argument("--interpret", action="store_true", help="run the graphs in eager torch")
    parser.add_argument("--resume", action="store_true", help="skip ops that were run as fully")
    parser.add_argument("--retry", nargs="+", default=[], choices=OUTCOMES, help="with --resume")
    parser.add_argument("--results", type=Path, help="a JSON-lines file; the default is cached")
    parser.add_argument("--page", type=Path, help="write the page of supported ops here")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    return parser.parse_args(arguments)


def main(arguments):
    options = parse(arguments)
    kind = [options.dtype, options.free, options.interpret and "interpreted"]
    kind += [options.target] * (options.target != "cpu")
    file_name = f"op_db_{'_'.join(filter(None, kind))}.jsonl"
    path = options.results or user_cache_path("firebrick") / file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    records = dict(map(json.loads, path.read_text().splitlines()))
    ops = operators(getattr(torch, options.dtype))
    chosen = {name: None for each in options.patterns for name in fnmatch.filter(ops, each)}

    def is_done(record):
        wanted = min(record["samples"], options.max_samples or record["samples"])
        return sum(record["counts"].values()) >= wanted and record["outcome"] not in options.retry

    names = [n for n in chosen if not (options.resume and n in records and is_done(records[n]))]
    for name, record in run(names, options):
        records[name] = record
        with path.open("a") as file:
            print(json.dumps([name, record]), file=file)
        print(f"{name}: {record['outcome']} {dict(record['counts'])}", flush=True)
        for outcome, notes in record["notes"].items():
            print(*(f"    {outcome}: {note}" for note in notes), sep="\n", flush=True)
    print(summary({name: records.get(name) for name in chosen}), f"Results: {path}")
    if options.page:
        options.page.write_text(page({name: records.get(name) for name in ops}))
    return int(any(records[name]["outcome"] in ("wrong", "crash") for name in chosen))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
