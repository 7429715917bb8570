"""The samplers, against a distribution whose ideal denoiser is known."""

import numpy as np
import pytest

from firebrick import InputError
from firebrick.runtime.tasks.noise import NoiseSchedule
from firebrick.runtime.tasks.sampling import denoise

MEAN, DEVIATION = 2.0, 0.5
SCHEDULES = [
    NoiseSchedule(),
    NoiseSchedule(curve="scaled-linear", last_beta=0.04, prediction="clean"),
    NoiseSchedule(curve="cosine", prediction="velocity"),
    NoiseSchedule(curve="flow", prediction="velocity", shift=3),
]


def ideal(schedule):
    """For normal data, the expected clean sample is linear in the noisy one."""

    def predict(sample, timestep):
        signal, spread = schedule.levels(np.array(timestep))
        gain = signal * DEVIATION**2 / ((signal * DEVIATION) ** 2 + spread**2)
        clean = MEAN + gain * (sample - signal * MEAN)
        of_clean, of_noise = schedule.target(signal, spread)
        return of_clean * clean + of_noise * (sample - signal * clean) / spread

    return predict


def sampled(schedule, **options):
    generator = np.random.default_rng(0)
    noise = generator.standard_normal((50, 8, 10))
    return denoise(ideal(schedule), noise, schedule, generator, **options)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda each: each.curve)
@pytest.mark.parametrize("options", [{}, {"sampler": "euler"}, {"eta": 1}])
def test_an_ideal_model_gives_its_distribution(schedule, options):
    samples = sampled(schedule, steps=400, **options)
    assert (samples.shape, samples.dtype) == ((50, 8, 10), np.float32)
    assert (samples.mean(), samples.std()) == pytest.approx((MEAN, DEVIATION), abs=0.03)


def test_clip_bounds_the_samples():
    assert sampled(NoiseSchedule(), steps=10, clip=1.5).max() == 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"steps": 1001}, "only 1000 timesteps"),
        ({"sampler": "heun"}, "sampler is 'heun'"),
        ({"spacing": "even"}, "spacing is 'even'"),
        ({"eta": 2}, "eta is 2"),
        ({"clip": 0}, "clip is 0"),
    ],
)
def test_bad_sampling_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sampled(NoiseSchedule(), **{"steps": 5} | options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"curve": "flow"}, "cannot be 'noise'"),
        ({"shift": 3}, "shift is 3"),
        ({"first_beta": 0.5}, "must rise"),
        ({"last_beta": 0.5}, "less signal"),
    ],
)
def test_bad_schedules_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        NoiseSchedule(**settings)


def test_a_prediction_that_is_not_finite_is_an_error():
    with pytest.raises(InputError, match="timestep 999 is not finite"):
        denoise(
            lambda x, t: x * np.nan, np.ones(2), NoiseSchedule(), np.random.default_rng(), steps=2
        )
