"""The prediction's model of the thread pool, on times that are given and not measured."""

import pytest

from firebrick.tools.scaling import Overheads, Submission, Timeline, Work, predict

FREE, ENDLESS = Overheads(0, 0, 0), 1e30


def work(workgroups, traffic=0):
    return Work(f"{len(workgroups)} workgroups", "", traffic, workgroups)


def pooled(*groups, python=0.0):
    return Timeline([Submission(list(groups), True)], python)


@pytest.mark.parametrize(
    ("workgroups", "threads", "seconds"),
    [(1, 16, 1), (64, 16, 4), (65, 16, 5), (127, 16, 8), (129, 16, 9), (136, 16, 16), (24, 2, 16)],
)
def test_threads_claim_eight_workgroups_at_once_if_each_can(workgroups, threads, seconds):
    found = predict(pooled([work([1.0] * workgroups)]), threads, FREE, ENDLESS)
    assert found.seconds == pytest.approx(seconds)


def test_only_a_barrier_keeps_dispatches_apart_and_the_last_to_end_is_blamed():
    long, short = work([4.0]), work([1.0] * 3)
    assert predict(pooled([long], [short]), 2, FREE, ENDLESS).seconds == pytest.approx(6)
    found = predict(pooled([long, short]), 2, FREE, ENDLESS)
    assert found.seconds == pytest.approx(4) and found.losses == [(long, 0.5)]


def test_overheads_python_and_small_functions_do_not_shrink():
    even = work([1.0] * 4)
    submissions = [Submission([[even, even], [even]], True), Submission([[even]], False)]
    found = predict(Timeline(submissions, 0.5), 4, Overheads(0.1, 0.01, 0.001), ENDLESS)
    assert found.seconds == pytest.approx(3 + 4 + 0.5 + 0.113)


def test_threads_that_have_slept_start_late_but_are_not_waited_for():
    costs, alone = Overheads(0.5, 0, 0), [work([1.0])]
    assert predict(pooled(alone, [work([1.0] * 4)]), 4, costs, ENDLESS).seconds == 2.75
    assert predict(pooled(alone, [work([0.125] * 2)]), 4, costs, ENDLESS).seconds == 1.625


def test_bandwidth_bounds_a_kernel_but_never_below_one_thread():
    timeline = pooled([work([1.0] * 8, traffic=40)])
    bounded = [predict(timeline, 8, FREE, rate).bounded_seconds for rate in (100, 10, 1)]
    assert bounded == pytest.approx([1, 4, 8])
