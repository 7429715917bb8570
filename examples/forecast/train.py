"""Train the brick, test it and plot its forecasts, with no torch: `python train.py FOLDER`."""

import math
import sys
import time
from pathlib import Path

import numpy as np
import series
from matplotlib.figure import Figure
from series import BATCH, DAY, HORIZON

import firebrick

EPOCHS = 8


def train(model):
    x, y = series.training_windows()
    batches = len(x) // BATCH
    print(f"{len(x)} windows: {batches} batches an epoch, with {len(x) % BATCH} left over")
    generator = np.random.default_rng(0)
    (group,) = model.param_groups
    rate = group["lr"]
    for epoch in range(EPOCHS):
        started, losses = time.perf_counter(), []
        for rows in generator.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH):
            progress = model.step_count / (EPOCHS * batches)
            group["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
            losses.append(model.train_step(x[rows], y[rows]).loss)
        milliseconds = 1000 * (time.perf_counter() - started) / batches
        print(
            f"epoch {epoch + 1}/{EPOCHS}: loss {np.mean(losses):.4f}, {milliseconds:.1f} ms a step"
        )
    group["lr"] = rate


def plot(forecast, naive, errors, path):
    """The test week, with a new forecast every six hours."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplots()
    days = np.arange(len(series.TEST)) / DAY
    axes.plot(days, series.TEST / 1000, color="black", linewidth=1, label="demand")
    for name, values, color in (("naive", naive, "silver"), ("N-BEATS", forecast, "firebrick")):
        gigawatts = (values[::HORIZON] * series.DEVIATION + series.MEAN) / 1000
        lines = axes.plot(days.reshape(-1, HORIZON).T, gigawatts.T, color=color, linewidth=1.6)
        lines[0].set_label(f"{name}, MSE {errors[name]:.3f}")
    axes.set(xlabel="day of the test week", ylabel="GW", xlim=(0, 7))
    axes.set_title("Electricity demand in England and Wales, forecast six hours ahead")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def main(folder):
    model = firebrick.load(folder / "nbeats.brick")
    train(model)
    model.save(folder / "nbeats-trained.brick")

    x, y = series.held_out_windows()
    forecast, naive = model.predict(x), x[:, -DAY : HORIZON - DAY]
    errors = {"N-BEATS": np.mean((forecast - y) ** 2), "naive": np.mean((naive - y) ** 2)}
    print(f"test MSE {errors['N-BEATS']:.4f}; naive (same time yesterday) {errors['naive']:.4f}")
    plot(forecast, naive, errors, folder / "forecast.png")
    print(f"wrote {folder / 'nbeats-trained.brick'} and {folder / 'forecast.png'}")

    if loaded := sys.modules.keys() & {"torch", "iree.compiler"}:
        sys.exit(f"the training process imported {', '.join(loaded)}")
    print("neither torch nor the compiler is among this process's modules")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
