import os
from pathlib import Path

import pytest

from funnelrank.job.training import Launch
from funnelrank.launch import launch
from tests.teams import lone_team


def test_gloos_network_thread_alone_is_of_the_batch_class():
    with lone_team():
        threads = {int(each.name): (each / "comm").read_text().strip() for each in Path("/proc/self/task").iterdir()}
        quiet = {name for thread, name in threads.items() if os.sched_getscheduler(thread) == os.SCHED_BATCH}
    assert quiet == {"gloo_tcp_loop"}


def everyones_cores(team):
    return team.each(lambda: os.sched_getaffinity(0))


@pytest.mark.parametrize("has_room", [True, False])
def test_local_workers_share_out_the_cores_unless_they_want_more_than_there_are(has_room):
    cores = os.sched_getaffinity(0)
    settings = Launch(workers=[2, 2], cpus_per_worker=1 if has_room else len(cores))
    first, second = launch(settings, lambda: everyones_cores)
    assert first | second == cores
    assert first & second == (set() if has_room and len(cores) > 1 else cores)
