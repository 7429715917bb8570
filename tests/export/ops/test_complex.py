"""Complex arithmetic and Fourier transforms, against eager torch."""

import numpy as np
import pytest
import torch
from torch import fft, nn

import firebrick
from tests.support.compare import Functions, compiled
from tests.support.per_example import assert_batches_as_a_loop

torch.manual_seed(0)


def on_complex(function, *shapes):
    """Complex at the inside only, so that the gradients are those of real tensors."""

    def run(*pairs):
        result = function(*map(torch.view_as_complex, pairs))
        return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result

    return (run, *(torch.randn(*shape, 2) for shape in shapes))


def rotary(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def autocorrelation(q, k):
    return fft.irfft(fft.rfft(q) * fft.rfft(k).conj(), n=q.shape[-1])


def state_space_kernel(a, c):
    steps = (a * 0.1).unsqueeze(-1) * torch.arange(6)
    return torch.einsum("hn,hnl->hl", c * ((a * 0.1).exp() - 1) / a, steps.exp()).real


def written_through_views(z, w):
    out = z * 1
    out.imag.mul_(2)
    out.conj()[1:].add_(w[1:])
    out.conj().imag[0] = 3.0
    return out


def spectrogram(x, window):
    return torch.stft(x, 16, 4, window=window, return_complex=True).abs()


def filtered(x, window, gain):
    spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
    return torch.istft(spectrum * gain, 16, 4, window=window, length=x.shape[-1])


def elementary(z):
    names = "exp expm1 log log1p sqrt rsqrt sin cos tan tanh sigmoid reciprocal sgn"
    return torch.stack([getattr(z, name)() for name in names.split()])


def transforms(n, norm):
    def run(x, pairs):
        z = torch.view_as_complex(pairs)
        spectra = [f(x, norm=norm) for f in (fft.rfft, fft.ihfft, fft.fft)] + [
            fft.ifft(z, norm=norm)
        ]
        return [torch.view_as_real(s.resolve_conj()) for s in spectra], fft.irfft(z, n, norm=norm)

    return run, torch.randn(2, n), torch.randn(2, n, 2)


WINDOW = torch.hann_window(16) + 0.1
CASES = Functions(
    {
        "rotary": (rotary, torch.randn(2, 5, 8), torch.randn(5, 4)),
        "fnet": (lambda x: fft.fftn(x, dim=(1, 2), norm="ortho").real, torch.randn(2, 6, 5)),
        "autocorrelation": (autocorrelation, torch.randn(2, 9), torch.randn(2, 9)),
        "state_space": on_complex(state_space_kernel, (2, 3), (2, 3)),
        "lazy_bits": on_complex(lambda z, w: z.mH @ w + z.conj().imag.T @ w.real, (3, 2), (3, 2)),
        "views": on_complex(written_through_views, (4,), (4,)),
        "polar_form": on_complex(lambda z: z.abs() + z.angle(), (7,)),
        "powers": on_complex(lambda z, w: z**w + z**2 + z**1.7 + 2**w + z**-1, (5,), (5,)),
        "scalars": on_complex(lambda z: (1j - z) / (2 + 1j) + z.real * 3j + (z == 1j), (5,)),
        "elementary": on_complex(elementary, (6,)),
        "statistics": on_complex(lambda z: z.var(0) + z.mean(0) + z.norm(dim=0), (4, 3)),
        "gathered": on_complex(lambda z: z[torch.tensor([2, 0, 2])].flip(1).cumsum(0), (4, 3)),
        "spectrogram": (spectrogram, torch.randn(2, 40), WINDOW),
        "filtered": (filtered, torch.randn(2, 40), WINDOW, torch.rand(9, 1)),
        "two_axes": (lambda x: fft.irfft2(fft.rfft2(x) * 2j, s=(5, 4)), torch.randn(2, 4, 7)),
        "odd": transforms(7, "forward"),
    }
)


@pytest.mark.parametrize("name", list(CASES))
def test_values_and_gradients_equal_eager(name):
    CASES.check(name, atol=1e-4)


def test_products_of_many_factors():
    products = on_complex(lambda z: z.cumprod(1) + z.prod(1, True) + z.matrix_exp(), (5, 5))
    cases = {"products": products}
    Functions(cases, gradients=False).check("products")


@pytest.mark.parametrize("n", [16000, 2 * 521])
def test_long_transforms_are_accurate_and_small(n):
    x = torch.randn(2, n)
    run = lambda _, x: (spectrum := fft.rfft(x), fft.irfft(spectrum, n))  # noqa: E731
    model = compiled(firebrick.Recipe(nn.Identity(), methods={"run": firebrick.Method(run, (x,))}))
    spectrum, signal = model.methods["run"](x)
    exact = np.fft.rfft(x.double().numpy())
    assert np.abs(spectrum - exact).max() < 1e-6 * np.abs(exact).max()
    assert not spectrum[:, [0, -1]].imag.any()
    np.testing.assert_allclose(signal, x, atol=1e-5)
    assert sum(each["size"] for each in model._session.state.buckets) < 1 << 20


class Spectral(nn.Module):
    """A Fourier neural operator's layer, with a complex parameter and a complex buffer."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 2, 4, dtype=torch.cfloat))
        self.register_buffer("average", torch.zeros(7, dtype=torch.cfloat))

    def forward(self, x, shift):
        spectrum = fft.rfft(x) * shift
        if self.training:
            self.average.lerp_(spectrum.detach().mean((0, 1)), 0.1)
        mixed = torch.zeros(len(x), 2, 7, dtype=torch.cfloat)
        mixed[:, :, :4] = torch.einsum("bix,iox->box", spectrum[:, :, :4], self.weight)
        return fft.irfft(mixed, n=12), mixed.conj()


def test_complex_parameters_buffers_inputs_and_outputs(tmp_path):
    module, batch = Spectral(), (torch.randn(5, 3, 12), torch.randn(7, dtype=torch.cfloat))
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.05)
    loss = lambda model, *batch: model(*batch)[0].square().mean()  # noqa: E731
    recipe = firebrick.Recipe(
        module, inputs=batch, train=firebrick.Objective(loss, batch, optimizer, clip_norm=0.5)
    )
    model = firebrick.load(firebrick.build(recipe, tmp_path / "spectral.brick"))
    for _ in range(3):
        optimizer.zero_grad()
        loss(module, *batch).backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        assert model.train_step(*batch).grad_norm == pytest.approx(norm.item(), rel=1e-5)
    model.save(tmp_path / "trained.brick")
    model = firebrick.load(tmp_path / "trained.brick")
    state = {key: torch.tensor(value) for key, value in model.state_dict().items()}
    torch.testing.assert_close(state, dict(module.state_dict()))
    outputs = tuple(map(torch.from_numpy, model.predict(*batch)))
    torch.testing.assert_close(outputs, module.eval()(*batch), rtol=1e-4, atol=1e-5)


def test_what_takes_no_complex_values_is_refused_by_name():
    cases = {"both": on_complex(lambda z: z.acosh() + torch.linalg.inv(z), (2, 2))}
    with pytest.raises(firebrick.UnsupportedError, match=r"(?s)aten.acosh.*aten.linalg_inv"):
        Functions(cases, gradients=False).check("both")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("back", [torch.Tensor.cfloat, lambda z: torch.view_as_real(z).float()])
def test_complex32_is_refused(back):
    cases = {"narrow": on_complex(lambda z: back(z.chalf()), (2, 2))}
    with pytest.raises(firebrick.UnsupportedError, match="complex32"):
        Functions(cases, gradients=False).check("narrow")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_dp_sgd_batches_each_case_as_a_loop_over_the_examples(name):
    assert_batches_as_a_loop(CASES, name)
