import multiprocessing
import time

import numpy as np
import pytest

from symmforce.backends.cpu.compiler.kernel import Array, Call, compiled
from symmforce.backends.cpu.compiler.tracing import loop
from symmforce.backends.cpu.team import team


class Counting(tuple):
    def arguments(self):
        return {"counts": Array((0,), integer=np.int64)}


def count_visits(form, given, work):
    for index in loop(work.stop, work.start):
        given.counts[index] += 1


def visits(threads, jobs, meanwhile=None):
    counts = np.zeros(7000, np.int64)
    call = Call(compiled(count_visits, Counting(), np.float32), counts=counts)
    for _ in range(jobs):
        team(threads).run([(call, start, start + 1000) for start in range(0, 7000, 1000)], meanwhile)
    return set(counts.tolist())


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_every_task_is_done_once_whether_the_others_are_awake_or_not(threads):
    assert visits(threads, 500) == {500}
    assert visits(threads, 3, lambda: time.sleep(0.05)) == {3}


def test_an_interrupted_job_leaves_the_team_fit_for_the_next():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        visits(3, 1, interrupt)
    assert visits(3, 5) == {5}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_a_team_of_its_own():
    visits(2, 1)
    process = multiprocessing.get_context("fork").Process(target=lambda: exit(visits(2, 5) != {5}))
    process.start()
    process.join(60)
    assert process.exitcode == 0
