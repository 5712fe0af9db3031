"""Sharing out tasks between real MPI ranks, and ending the job when one fails."""

import sys

import pytest
import support

TWO_POOLS = """
import time
from hpc.pool import spread
from hpc.ranks import all_or_nothing, world
with all_or_nothing():
    results, slow_rank = [], 1
    def work(task):
        while world().rank == slow_rank and not __import__("os").path.exists("last-task-done"):
            time.sleep(0.01)
        if task == 39:
            open("last-task-done", "w")
        return task, world().rank
    spread(work, range(40), results.append)
    spread(lambda task: (task, -1), [40], results.append)
    assert world().gather("back") == ["back"] * 3
    if world().is_root:
        assert sorted(task for task, _ in results) == list(range(41))
        assert [rank for _, rank in results].count(slow_rank) == 1
        print("all back")
"""

FAILURE = """
import os, sys, time
from hpc.errors import BadInput
from hpc.pool import spread
from hpc.ranks import all_or_nothing, world
with all_or_nothing():
    def work(task):
        if world().rank == {rank}:
            {in_task}
        time.sleep(0.05)
    def on_result(result):
        {in_callback}
    spread(work, range(10_000), on_result)
"""


def test_a_stuck_rank_holds_up_one_task_and_workers_return(tmp_path):
    assert "all back" in support.call(support.on_ranks(3, sys.executable, "-c", TWO_POOLS), cwd=tmp_path, timeout=120)


@pytest.mark.parametrize(
    ("rank", "in_task", "in_callback", "status", "message"),
    [
        (1, "raise BadInput('boom')", "pass", 2, "error on rank 1: boom"),
        (0, "sys.exit(0)", "pass", 1, "SystemExit: 0"),
        (1, "os.kill(os.getpid(), 9)", "pass", 128 + 9, "signal 9"),
        (1, "pass", "raise RuntimeError('boom')", 1, "error on rank 0: boom"),
    ],
)
def test_a_failure_anywhere_ends_the_job_with_its_status_and_cause(rank, in_task, in_callback, status, message):
    script = FAILURE.format(rank=rank, in_task=in_task, in_callback=in_callback)
    # Left to run, the tasks would outlast the timeout.
    assert message in support.call(support.on_ranks(2, sys.executable, "-c", script), status=status, timeout=120)


def test_a_launcher_that_starts_separate_jobs_is_caught():
    lone = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    output = support.reion("doctor", environment=lone, status=2)
    assert "started 4 processes, but MPI sees 1" in output
