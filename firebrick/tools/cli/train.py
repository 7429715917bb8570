"""firebrick train"""

import argparse
import zlib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.loading import load
from firebrick.runtime.manifest import Manifest
from firebrick.runtime.model import Model
from firebrick.runtime.system.platform import OS
from firebrick.runtime.tasks.loop import with_highest
from firebrick.runtime.tasks.text.training import usual_rate
from firebrick.runtime.training.dp_sgd import privacy_in
from firebrick.tools.cli import options
from firebrick.tools.cli.batches import Batches
from firebrick.tools.cli.data import Data
from firebrick.tools.cli.feeds import rows_axis
from firebrick.tools.cli.job import Job, joined
from firebrick.tools.cli.loop import TrainingLoop, steps_per_epoch, summary
from firebrick.tools.cli.output import Outcome, check_output, count, same_file, say
from firebrick.tools.cli.runs import Run, Settings
from firebrick.tools.cli.samples import Samples
from firebrick.tools.cli.series import scale_batches
from firebrick.tools.cli.texts import TextBatches, are_texts, read_rows

SUMMARY = "train a brick on a data file, without torch"
EXAMPLES = """examples:
  firebrick train model.brick train.npz -o tuned.brick --epochs 8 --validation test.npz
  firebrick train model.brick x=x.npy y=y.npy -o tuned.brick --schedule cosine --warmup 100
  firebrick train chat.brick chats.jsonl -o tuned.brick --epochs 3 --memory-limit 150MB
  firebrick train tuned.checkpoint.brick train.npz -o tuned.brick --resume
  mpirun -n 4 firebrick train model.brick train.npz -o tuned.brick"""

_TEXT_HELP = "or, for a language model, .jsonl or .txt files with an example in each line"
_DATA_FACTS = ("rows", "batch_size", "left_out", "cut")
_EPOCH_FACTS = ("number", "steps", "skipped", "loss", "validation_loss")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    positive: dict[str, Any] = {"type": options.at_least(1), "metavar": "N"}
    add = parser.add_argument
    add("brick", metavar="BRICK")
    add("data", nargs="+", metavar="DATA", help=f"{options.DATA_HELP}; {_TEXT_HELP}")
    add("-o", "--output", required=True, metavar="OUT", help="the trained brick to write")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", **positive, help="passes over the data (default: 1)")
    length.add_argument("--steps", **positive, help="optimizer steps, in place of --epochs")
    add(
        "--validation",
        action="extend",
        nargs="+",
        metavar="DATA",
        help="data whose eval-mode loss is reported after each epoch",
    )
    add("--objective", metavar="NAME", help="which to train, if the brick has several")
    add("--batch-size", **positive, help="rows in each call (default: the most that BRICK takes)")
    add("--accumulate", **positive, help="average the gradients of N batches in each step")
    add("--seed", type=options.at_least(0), help="of shuffling and dropout (default: the brick's)")
    add("--no-shuffle", dest="shuffle", action="store_false", default=None, help="keep the order")
    add(
        "--lr",
        type=options.at_least(0, float),
        help="the highest parameter group's rate; the others keep their ratio to it",
    )
    add("--warmup", type=options.at_least(0), metavar="N", help="steps in which the rate rises")
    add("--schedule", choices=["constant", "cosine"], help="after the warm-up (default: constant)")
    add("--checkpoint", metavar="FILE", help="default: OUT, with .checkpoint before its suffix")
    add("--checkpoint-every", **positive, help="steps; Ctrl-C and SIGTERM always write one")
    add("--resume", action="store_true", help="go on with the run that wrote BRICK")
    add("--overwrite", action="store_true", help="allow replacing BRICK, or an older checkpoint")
    add("--no-mpi", dest="mpi", action="store_false", help="train alone, even under mpirun")
    options.add_delta(parser)
    options.add_device(parser)
    options.add_threads(parser)
    options.add_memory_options(parser, training=True)


def run(arguments: argparse.Namespace) -> Outcome:
    with joined(use_mpi=arguments.mpi) as job:
        arguments.ranks = job.size
        outcome = _train(arguments, job)
    return replace(outcome, is_printed=not job.rank)


def _train(arguments: argparse.Namespace, job: Job) -> Outcome:
    manifest = read_brick(arguments.brick).manifest
    saved = _run_to_resume(arguments, manifest)
    settings = _settings(arguments, manifest, saved)
    words = arguments.data, arguments.validation or []
    is_text = are_texts(files := [*words[0], *words[1]])
    if not is_text:
        data, held_out = map(Data, words)
        files = data.files + held_out.files
    checkpoint = _checkpoint_path(arguments)
    if not job.rank:
        _check_outputs(arguments, checkpoint, files)

    if any("accumulated" in each for each in manifest["progress"]["trainers"].values()):
        raise InputError(
            f"{arguments.brick} was saved in the middle of a step, with accumulated gradients. "
            "Load it, call apply_gradients or zero_grad, and save it again."
        )
    entry = manifest["objectives"][settings.objective]["evaluate"]
    if arguments.validation and isinstance(entry, str):
        raise BrickError(f"--validation needs the loss in eval mode, which failed: {entry}")
    if is_text:
        training, validation = _text_batches(arguments, settings)
    else:
        training, validation = _array_batches(manifest, settings, data, held_out)
    scaling = scale_batches(manifest["progress"]["metadata"], training, validation)
    if arguments.epochs or not settings.steps:
        per_epoch = steps_per_epoch(training, settings.accumulate)
        settings = replace(settings, steps=(arguments.epochs or 1) * per_epoch)
    step_count = manifest["progress"]["trainers"][settings.objective]["step_count"]
    record = Run(settings, training.fingerprint, step_count)
    record = saved.continued_as(record) if saved else record

    if len(set(job.gather(zlib.crc32(repr(record).encode())))) > 1:
        raise InputError("The ranks have different data or flags. Give every rank all of the data.")

    given = options.memory_options(arguments) | {"communicator": job.communicator}
    with load(arguments.brick, threads=arguments.threads, seed=settings.seed, **given) as model:
        if arguments.delta is not None:  # fail now if reporting epsilon would fail at the end
            model.objectives[settings.objective].epsilon(arguments.delta)
        _check_own_schedule(model, settings)
        model.metadata |= scaling
        lr, trainer = settings.lr, model.objectives[settings.objective]
        if is_text and lr is None and not saved and (lr := usual_rate(model.assets, trainer)):
            say(f"The adapter learns at a rate of {lr:g}; --lr chooses another.")
        if lr is not None and not saved:
            _set_rates(model, settings.objective, lr)
        loop = TrainingLoop(
            model, record, training, validation, checkpoint, arguments.checkpoint_every, job
        )
        with loop.catching_signals():
            _announce(loop)
            loop.train()
            _require_progress(loop, arguments.output)
            stopped_by = loop.stopped_by
            loop.save(checkpoint if stopped_by else arguments.output)
        epsilon = None if arguments.delta is None else model.epsilon(arguments.delta)
    outcome = _outcome(arguments, loop, stopped_by)
    if epsilon is None:
        return outcome
    text = f"{outcome.text}\nSpent so far: epsilon {epsilon:.4g} at delta {arguments.delta:g}."
    return replace(outcome, text=text, data=outcome.data | {"epsilon": epsilon})


def _text_batches(
    arguments: argparse.Namespace, settings: Settings
) -> tuple[Batches, Batches | None]:
    files = arguments.data, arguments.validation or []
    rows, held_out = read_rows(arguments.brick, settings.objective, *files)
    assert rows
    training = TextBatches(rows, "training", settings.batch_size, settings.ranks)
    return training, TextBatches(held_out, "validation", settings.batch_size) if held_out else None


def _array_batches(
    manifest: Manifest, settings: Settings, data: Data, held_out: Data
) -> tuple[Batches, Batches | None]:
    objective: Any = manifest["objectives"][settings.objective]
    axis, most = rows_axis(manifest, objective["gradient"]), settings.batch_size
    training: Batches
    if privacy := privacy_in(manifest, settings.objective):
        if most:
            raise InputError("A private sample's size follows its rate; leave out --batch-size.")
        training, axis = Samples(objective["gradient"], data, privacy), 0
    else:
        training = Batches(objective["gradient"], axis, data, "training", most, settings.ranks)
    if not (held_out.files or held_out.named):
        return training, None
    held_out.named |= {k: value for k, value in data.numbers().items() if k not in held_out}
    return training, Batches(objective["evaluate"], axis, held_out, "validation", most)


def _run_to_resume(arguments: argparse.Namespace, manifest: Manifest) -> Run | None:
    saved = Run.saved_in(manifest)
    if arguments.resume and not saved:
        raise InputError(
            f"{arguments.brick} holds no run to resume. Give the checkpoint as BRICK; "
            f"this command's would be {_checkpoint_path(arguments)}."
        )
    if saved and not arguments.resume and saved.step < saved.settings.steps:
        say(f"{arguments.brick} is a checkpoint; without --resume, a new run starts from it.")
    return saved if arguments.resume else None


def _settings(arguments: argparse.Namespace, manifest: Manifest, saved: Run | None) -> Settings:
    """The flags that were given. The others come from the resumed run, or are the defaults."""
    if not (names := list(manifest["objectives"])):
        raise BrickError("This brick cannot train. Build it with Recipe(train=Objective(...)).")
    defaults = Settings(names[0] if len(names) == 1 else "", manifest["progress"]["seed"])
    given = options.given_flags(arguments, *(field.name for field in fields(Settings)))
    settings = replace(saved.settings if saved else defaults, **given)
    if settings.objective not in names:
        found = f"no objective {settings.objective}" if settings.objective else "several objectives"
        raise InputError(f"This brick has {found}. Choose with --objective: {', '.join(names)}.")
    return settings


def _checkpoint_path(arguments: argparse.Namespace) -> str:
    output = Path(arguments.output)
    return arguments.checkpoint or str(output.parent / f"{output.stem}.checkpoint{output.suffix}")


def _check_outputs(arguments: argparse.Namespace, checkpoint: str, data_files: list[str]) -> None:
    output, brick = arguments.output, arguments.brick
    check_output(output, data_files)
    check_output(checkpoint, data_files)
    if arguments.overwrite:
        return
    check_output(output, [brick], ", or pass --overwrite")
    if arguments.resume and same_file(checkpoint, brick):
        return
    check_output(checkpoint, [brick], " with --checkpoint, or pass --overwrite")
    if Path(checkpoint).exists() and not _is_superseded(checkpoint, output):
        raise InputError(
            f"{checkpoint} exists, and this run's checkpoints would replace it. To go on from it, "
            "give it as BRICK with --resume; to start again, pass --overwrite."
        )


def _is_superseded(checkpoint: str, output: str) -> bool:
    """Whether the checkpoint's run went on to finish."""
    try:
        early, late = (Run.saved_in(read_brick(path).manifest) for path in (checkpoint, output))
    except (BrickError, OSError):
        return False
    if not early or not late:
        return False
    return (early.settings, early.data, late.step) == (
        late.settings,
        late.data,
        late.settings.steps,
    )


def _check_own_schedule(model: Model, settings: Settings) -> None:
    sets_rates = settings.lr is not None or settings.warmup or settings.schedule != "constant"
    if sets_rates and model.objectives[settings.objective].is_scheduled:
        raise InputError(
            "This brick follows its own schedule, so it takes no --lr, --warmup or --schedule. "
            'Leave them out, or build it with Objective(scheduler="manual").'
        )


def _require_progress(loop: TrainingLoop, output: str) -> None:
    steps = loop.run.settings.steps
    if loop.run.skipped == steps:
        raise InputError(
            f"Every step was skipped, {steps} in all, as no gradient was finite. "
            f"{output} was not written. Look for NaN or infinity in the data."
        )
    is_whole_run = sum(epoch.steps for epoch in loop.epochs) == steps
    if is_whole_run and not loop.training.is_private and not any(e.rows for e in loop.epochs):
        raise InputError(
            "No batch had anything to train on: each had a batch_weight of 0 or a loss of NaN. "
            f"{output} was not written. Look for labels that are all ignored."
        )


def _set_rates(model: Model, objective: str, highest: float) -> None:
    groups = model.objectives[objective].param_groups
    rates = with_highest([group["lr"] for group in groups], highest)
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate


def _announce(loop: TrainingLoop) -> None:
    settings = loop.run.settings
    say(loop.training.description(shuffled=settings.shuffle))
    if rest := len(loop.training) % settings.accumulate:
        batches = count(rest, "batch", "batches")
        say(f"The last step of each epoch averages {batches}, not {settings.accumulate}.")
    if loop.validation:
        say(loop.validation.description(shuffled=False))
    if settings.warmup > settings.steps:
        say(f"warning: the run ends after {settings.steps} of {settings.warmup} warm-up steps.")
    if loop.run.step:
        say(f"Resuming after step {loop.run.step} of {settings.steps}.")


def _outcome(arguments: argparse.Namespace, loop: TrainingLoop, stopped_by: int | None) -> Outcome:
    record = loop.run
    report: dict[str, Any] = {
        "output": loop.checkpoint if stopped_by else arguments.output,
        "steps": record.step,
        "skipped": record.skipped,
        "epochs": [{key: getattr(epoch, key) for key in _EPOCH_FACTS} for epoch in loop.epochs],
    }
    for name, data in (("training", loop.training), ("validation", loop.validation)):
        report[name] = data and {k: getattr(data, k) for k in _DATA_FACTS}
    if not stopped_by:
        skipped = f" ({record.skipped:,} skipped)" if record.skipped else ""
        text = f"Wrote {arguments.output} after {count(record.step, 'step')}{skipped}."
        return Outcome(f"{text} Last epoch: {summary(record.epoch)}.", report)
    words = ["mpirun", "-n", str(loop.job.size)] if loop.job.size > 1 else []
    words += ["firebrick", "train", loop.checkpoint, *arguments.data, "-o", arguments.output]
    words += [f"--validation={word}" for word in arguments.validation or ()]
    words += [f"--checkpoint={loop.checkpoint}"] if arguments.checkpoint else []
    words += [f"--checkpoint-every={loop.checkpoint_every}"] if loop.checkpoint_every else []
    words += [f"--device={arguments.device}"] if arguments.device else []
    words += [f"--delta={arguments.delta}"] if arguments.delta else []
    words += ["--overwrite"] if arguments.overwrite else []
    report["resume"] = OS.command_line([*words, "--resume"])
    text = f"Stopped after step {record.step} of {record.settings.steps}. To go on:"
    return Outcome(f"{text}\n  {report['resume']}", report, 128 + stopped_by)
