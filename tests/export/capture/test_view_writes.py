"""In-place writes through views whose elements leave gaps, or share memory."""

import pytest
import torch

import firebrick
from tests.support.compare import Functions

torch.manual_seed(0)
X, Y = torch.randn(6, 7), torch.randn(6, 7)


def writing(write):
    def run(x, y):
        h = x * 2
        earlier = h[1:]
        return write(h, y), h, earlier + 1

    return run, X, Y


def view_then_base(h, y):
    windows = h.unfold(1, 2, 3)
    windows.mul_(3)
    h.add_(y)
    return windows[..., 0].sub_(1) + windows[..., 1]


def other_layout(h, y):
    turned = (h.t() * 2).masked_fill_(y.t() > 0, 1)
    return turned.as_strided((3, 2), (7, 2), 1) + 0


def turned_in_place(h, y):
    turned = (h * y).t_()
    turned.unfold(0, 2, 3).add_(1)
    return turned.unsqueeze_(0)


def complex_windows(h, y):
    z = torch.complex(h, y)
    z.unfold(1, 2, 3).mul_(1j)
    return torch.view_as_real(z)


FUNCTIONS = Functions(
    {
        "windows with gaps": writing(lambda h, y: h.unfold(1, 2, 3).add_(y[:, :2, None]) + 0),
        "windows of windows": writing(lambda h, y: h.unfold(0, 2, 4).unfold(1, 1, 2).neg_() + 0),
        "one of overlapping windows": writing(lambda h, y: h.unfold(1, 3, 1)[:, 2].zero_() + 0),
        "overlap and add": writing(lambda h, y: h.unfold(1, 3, 2).add_(y.unfold(1, 3, 2)) + 0),
        "overlap and scale": writing(lambda h, y: h.unfold(0, 3, 1).mul_(0.5) + 0),
        "overlap and copy": writing(lambda h, y: h.unfold(1, 3, 2).copy_(y[:, :3, None]) + 0),
        "row of an expansion": writing(lambda h, y: h.expand(3, 6, 7)[1].add_(y) + 0),
        "filled expansion": writing(lambda h, y: h.data[0].expand(100, 7).fill_(4) + 0),
        "as_strided of a slice": writing(lambda h, y: h[2:].as_strided((3,), (8,)).exp_() + 0),
        "unsafe chunk": writing(lambda h, y: h.unsafe_chunk(2)[1].data.add_(1) + 0),
        "view, then base": writing(view_then_base),
        "another layout": writing(other_layout),
        "turned in place": writing(turned_in_place),
        "complex": writing(complex_windows),
    }
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    FUNCTIONS.check(name)


def test_a_write_whose_result_is_undefined_is_refused_at_its_line():
    case = writing(lambda h, y: h.unfold(1, 3, 1).cumsum_(0))
    with pytest.raises(firebrick.UnsupportedError, match=r"share memory(.|\n)*view_writes.py"):
        Functions({"scan": case}).check("scan")
