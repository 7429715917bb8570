"""The defaults suit a container, and a machine that has run out of something says so."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import firebrick
from firebrick.runtime.system.detect import available_memory, usable_cores
from firebrick.runtime.system.platform import OS, cgroups
from tests.support.memory_models import wide_recipe


def enter_container(root, cgroup, files, monkeypatch):
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = Path(os.path.normpath(root / "sys/fs/cgroup" / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    monkeypatch.setattr(cgroups, "ROOT", root)


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": "5000",
                "a/memory.stat": "anon 700\nfile 3000\nshmem 300",
            },
        ),
        ("0::/", {"memory.max": "9000", "memory.high": "5000", "memory.stat": "anon 1000"}),
        ("0::/a/b", {"a/b/memory.high": "8000", "a/memory.high": "4000", "a/memory.max": "max"}),
        (
            "5:cpu:/\n4:memory:/docker/x\n0::/",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "total_cache 3000\ntotal_rss 1000",
            },
        ),
    ],
)
def test_the_default_limit_is_what_the_cgroups_leave(cgroup, files, tmp_path, monkeypatch):
    enter_container(tmp_path, cgroup, files, monkeypatch)
    assert available_memory() == 4000


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "125000 50000"}, 3),
        ("3:cpu,cpuacct:/docker/x", v1_quota("cpu,cpuacct", "200000"), 2),
        ("3:cpuacct,cpu:/a/b", v1_quota("cpu/a/b", "-1") | v1_quota("cpu/a", "400000"), 4),
        ("2:cpuset:/a\n3:cpu:/b", v1_quota("cpu/a", "100000") | v1_quota("cpu/b", "-1"), 16),
    ],
)
def test_the_default_threads_keep_within_the_cpu_quota(cgroup, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    enter_container(tmp_path, cgroup, files, monkeypatch)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("in_memory", "expected"),
    [([], "temporary"), (["temporary"], "/var/tmp"), (["temporary", "/var"], "home")],
)
def test_the_spill_file_goes_to_a_disk(in_memory, expected, tmp_path, monkeypatch):
    for name in ("temporary", "home"):
        (tmp_path / name).mkdir()
    mounts = {"/": "ext4"} | {str(tmp_path / name): "tmpfs" for name in in_memory}
    partitions = [SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert OS.folder_on_disk() == str(tmp_path / expected)


@pytest.fixture(scope="module")
def brick(tmp_path_factory):
    path = tmp_path_factory.mktemp("machine") / "model.brick"
    return firebrick.build(wide_recipe(depth=2), path, check=False, golden=False)


# It forks for each amount of room, from a process that has not loaded a brick.
UNDER_LIMITS = """
import json, logging, os, resource, signal, sys
import numpy as np, psutil, firebrick
path, limit, rooms, options = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
x = np.ones((4, 1024), "f4")
logging.disable()
for room in rooms:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, f"it crashed or hung with {room}"
        continue
    signal.alarm(60)
    me = psutil.Process()
    used = {"AS": me.memory_info().vms, "NOFILE": me.num_fds(), "FSIZE": 0}[limit]
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (used + room,) * 2)
    try:
        model = firebrick.load(path, **options)
        model.predict(x), model.train_step(x, x), model.clone().train_step(x, x)
        print("works", flush=True)
    except firebrick.FirebrickError as error:
        print(type(error).__name__, error, flush=True)
    os._exit(0)
"""


def under_limits(brick, limit, rooms, **options):
    given = brick, limit, json.dumps(list(rooms)), json.dumps(options)
    run = subprocess.run(
        [sys.executable, "-c", UNDER_LIMITS, *given], capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout.splitlines()


@pytest.mark.parametrize(
    ("threads", "step"),
    [(2, 12), *(pytest.param(threads, 2, marks=pytest.mark.slow) for threads in (1, 2, 8))],
)
def test_more_address_space_never_fails_where_less_works(brick, threads, step):
    outcomes = under_limits(brick, "AS", range(0, 400 << 20, step << 20), threads=threads)
    least = outcomes.index("works")
    assert least and set(outcomes[least:]) == {"works"}
    assert all(each.startswith("MemoryLimitError") for each in outcomes[:least])


def test_running_out_of_file_descriptors_is_not_called_a_lack_of_memory(brick):
    *failures, last = under_limits(brick, "NOFILE", [*range(2, 9), 50], threads=2)
    assert last == "works" and failures[0] != "works"
    assert all("many open files" in each for each in failures if each != "works")


def test_a_disk_that_takes_no_byte_is_a_spill_error(brick):
    (outcome,) = under_limits(brick, "FSIZE", [0], rungs=["page"])
    assert outcome.startswith("SpillError") and "spill_dir" in outcome
