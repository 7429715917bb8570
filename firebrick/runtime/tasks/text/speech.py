"""Whisper's prompt: the log-mel features of a recording, and the tokens that start a transcript."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from firebrick.runtime.errors import InputError

EXTRACTOR = "WhisperFeatureExtractor"
UNKNOWN_LANGUAGE = -1  # stands in the second place until the model has heard the recording

_HIGHEST_HERTZ = 8000
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27
_DECADES = 8  # of power that are kept below the loudest


def first_tokens(
    start: int, config: Mapping[str, Any], language: str | None, task: str | None
) -> list[int]:
    """The start token, then any that name the language and the task, and ask for no timestamps.

    With neither given, they are those that the generation config forces, as in transformers.
    """
    language = config.get("language") if language is None else language
    task = config.get("task") if task is None else task
    languages = {name.strip("<|>"): n for name, n in config.get("lang_to_id", {}).items()}
    forced = []
    if language is None and task is None:
        forced = [token for _, token in config.get("forced_decoder_ids", ())]
    if language is not None:
        forced = [_token_for("language", str(language).strip("<|>").lower(), languages)]
        task = "transcribe" if task is None and "task_to_id" in config else task
    elif languages and forced[:1] in ([], [None]):
        forced[:1] = [UNKNOWN_LANGUAGE]
    if task is not None:
        forced.append(_token_for("task", str(task), config.get("task_to_id", {})))
    if (untimed := config.get("no_timestamps_token_id")) not in forced[-1:]:
        forced.append(untimed)
    return [start, *(token for token in forced if token is not None)]


def _token_for(setting: str, value: str, tokens: Mapping[str, int]) -> int:
    if value not in tokens:
        known = f"it must be one of {', '.join(tokens)}" if tokens else "this model takes none"
        raise InputError(f"{setting} is {value!r}; {known}.")
    return tokens[value]


def log_mel(waveform: np.ndarray, config: Mapping[str, Any]) -> np.ndarray:
    """The features [mels, frames] of a waveform, padded with silence to the model's one length."""
    rate, size, hop = config["sampling_rate"], config["n_fft"], config["hop_length"]
    samples = rate * config["chunk_length"]
    if not 0 < len(waveform) <= samples:
        raise InputError(
            f"The recording has {len(waveform)} samples, but this model takes from 1 to {samples}, "
            f"which is {config['chunk_length']} s at {rate} Hz. Cut a longer one into pieces."
        )
    padded = np.pad(np.pad(waveform, (0, samples - len(waveform))), size // 2, "reflect")
    frames = sliding_window_view(padded, size)[::hop][:-1] * np.hanning(size + 1)[:-1]
    power = np.square(np.abs(np.fft.rfft(frames)))
    filters = _mel_filters(config["feature_size"], np.fft.rfftfreq(size, 1 / rate))
    # A matmul would wake numpy's BLAS threads, which then spin beside the encoder's.
    decades = np.log10(np.einsum("mb,fb->mf", filters, power).clip(min=1e-10))
    return (decades.clip(min=decades.max() - _DECADES) + 4) / 4


def _mel_filters(count: int, bins: np.ndarray) -> np.ndarray:
    """Triangles of equal area over these frequencies, evenly spaced in mels."""
    highest = _KNEE_MELS + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP
    mels = np.linspace(0, highest, count + 2)[:, None]
    above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
    return slopes.clip(min=0) * 2 / (high - low)
