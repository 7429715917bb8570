"""Ops that rearrange, rank and transform sequences of a free length, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support.ragged import Ragged, floats, integers

R, T, S = Dim("rows", max=5), Dim("length", max=37), Dim("other", max=9)
SEVERAL, AUDIO = Dim("several", min=4, max=21), Dim("samples", min=16, max=700)
TABLE = floats(R, T)
attend = F.scaled_dot_product_attention


def pairs(z):
    return torch.view_as_real(z.resolve_conj())


def spectrogram(x):
    return torch.stft(x, 16, 5, window=torch.hann_window(16), return_complex=True)


def filtered(x, mask):
    window = torch.hann_window(16)
    return torch.istft(spectrogram(x) * mask, 16, 5, window=window, length=x.shape[-1])


def multi_head(x, memory, weight, hidden):
    hidden = (hidden == 0) & (torch.arange(len(memory)) > 0)
    options = {"key_padding_mask": hidden, "training": False}
    weights = weight / 4, None, None, None, False, 0.0, weight[:8], None
    return [
        F.multi_head_attention_forward(
            x, memory, memory, 8, 2, *weights, need_weights=each, **options
        )[0]
        for each in (False, True)
    ]


def bags(table, index, mode):
    return F.embedding_bag(index.flatten(), table, torch.arange(len(index)), mode=mode)


MOVES = Ragged(
    {
        "roll": (lambda x: (x.roll(3, 1), x.roll((-1, len(x)), (0, 1)), x.roll(2)), TABLE),
        "halves": (lambda x: (*x.chunk(2, 1), F.glu(x)), floats(R, 2 * S)),
        "uneven": (lambda x: (*x.chunk(2), *x.tensor_split(3)), floats(SEVERAL, 2)),
        "split": (lambda x: (*x.split([1, len(x) - 1]), *x.split(2, 1)), floats(S, 5)),
        "unbind": (lambda x: torch.stack(x.unbind(1)[::-1], 2), floats(R, 3, S)),
        "triangles": (lambda x: (x.tril(), x.triu(1), x.tril(x.shape[1] - len(x))), floats(S, T)),
        "diagonals": (lambda x: (x.diagonal(1), x[0].diag(), x.trace()), floats(S, T)),
        "repeats": (lambda x: (x.repeat_interleave(3, 1), x.repeat_interleave(len(x), 0)), TABLE),
        "windows": (lambda x: x.unfold(1, 4, 3), floats(R, SEVERAL)),
        "differences": (lambda x: (x.diff(), x.cumprod(0), x.logcumsumexp(1)), TABLE),
        "top": (
            lambda x: (*x.topk(3), *x.topk(x.shape[1] // 2, largest=False)),
            floats(R, SEVERAL),
        ),
        "ranks": (lambda x: (x.argsort(), *x.cummax(1), *x.median(1), x.argmin(0)), TABLE),
        "quantile": (lambda x: x.quantile(0.3, 1), TABLE),
        "search": (lambda a, b: torch.searchsorted(a.sort()[0], b), TABLE, floats(R, S)),
        "one_hot": (lambda x: F.one_hot(x, x.shape[1]), integers(R, T, below=T)),
        "bags": (
            lambda *x: [bags(*x, mode) for mode in ("sum", "mean", "max")],
            *(floats(11, 3), integers(R, S, below=11)),
        ),
        "bags_of_rows": (F.embedding_bag, integers(R, S, below=11), floats(11, 3)),
        "einsum": (
            lambda a, b: torch.einsum("rtd,rsd->tsr", a, b),
            floats(R, T, 3),
            floats(R, S, 3),
        ),
        "distances": (lambda a, b: (torch.cdist(a, b), F.pdist(a)), floats(S, 3), floats(T, 3)),
        "ramps": (
            lambda x: (
                x * torch.linspace(-1, 2, x.shape[1]),
                torch.linspace(0, len(x), 4),
                torch.logspace(0, 1, len(x)),
                torch.eye(*x.shape),
            ),
            TABLE,
        ),
        "tapers": (
            lambda x: [
                window(x.shape[1], periodic)
                for window in (
                    torch.hann_window,
                    torch.hamming_window,
                    torch.blackman_window,
                    torch.bartlett_window,
                )
                for periodic in (False, True)
            ],
            TABLE,
        ),
    }
)
SPECTRA = Ragged(
    {
        "stft": (lambda x: pairs(spectrogram(x)), floats(R, AUDIO)),
        "istft": (filtered, floats(R, AUDIO), floats(9, 1)),
        "rfft": (lambda x: pairs(torch.fft.rfft(x, norm="ortho")), TABLE),
        "irfft": (lambda x: torch.fft.irfft(torch.fft.rfft(x)[:, :3], x.shape[1]), TABLE),
        "fft2": (lambda x: torch.fft.fftshift(torch.fft.fft2(x)).real, floats(2, S, T)),
        "long": (lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2, x.shape[1]), floats(2, AUDIO)),
        "frequencies": (
            lambda x: (torch.fft.fftfreq(len(x)), torch.fft.rfftfreq(len(x), 0.5)),
            floats(T),
        ),
    }
)
ATTENTION = Ragged(
    {
        "grouped": (
            lambda *x: attend(*x, is_causal=True, enable_gqa=True),
            *(floats(R, 4, T, 8), *[floats(R, 2, T, 8)] * 2),
        ),
        "few_queries": (attend, floats(2, R, 8), *[floats(2, T, 8)] * 2),
        "learned_bias": (attend, *[floats(R, 2, T, 8)] * 3, floats(2, T, T)),
        "free_width": (attend, *[floats(2, T, S)] * 3),
        "free_scale": (lambda *x: attend(*x, scale=x[0].shape[1] ** -0.5), *[floats(R, T, 8)] * 3),
        "multi_head": (
            multi_head,
            *(floats(T, R, 8), floats(S, R, 8), floats(24, 8), integers(R, S, below=3)),
        ),
    }
)
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MOVES)
def test_moves(name):
    MOVES.check(name)


@pytest.mark.parametrize("name", SPECTRA)
def test_spectra(name):
    SPECTRA.check(name)


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    ATTENTION.check(name)
