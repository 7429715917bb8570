"""What the zoo's page compares with: a scan compiled in pieces gives the scan's own results."""

import pytest
import torch

import firebrick
from benchmarks.harness.compiled_scan import compiled_scan, replace_scan
from scripts.zoo_page import trains_with_a_scan


@pytest.mark.parametrize(("unroll", "pieces"), [(5, [5, 5, 2]), (12, [])])
def test_a_scan_in_pieces_gives_the_same_loss_and_gradients(unroll, pieces):
    model, lengths = firebrick.models.recipe("mamba", layers=1).model, []
    batch = model.example_batch()

    def results():
        loss = model.loss(*batch)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    def noting_lengths(loop):
        def run(body, carry, leaves, structure, dim):
            lengths.append(leaves[0].shape[dim])
            return loop(body, carry, leaves, structure, dim)

        return run

    expected = results()
    with replace_scan(compiled_scan(unroll, noting_lengths)):
        torch.testing.assert_close(results(), expected)
    assert lengths == pieces


def test_only_a_scan_in_the_training_step_counts():
    # DeepAR trains through nn.LSTM, and scans only to draw its forecasts.
    assert list(filter(trains_with_a_scan, ["nbeats", "deepar", "hawk"])) == ["hawk"]
