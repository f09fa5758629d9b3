import os

import pytest

from funnelrank.job.training import Launch
from funnelrank.launch import launch


def everyones_cores(team):
    return team.each(lambda: os.sched_getaffinity(0))


@pytest.mark.parametrize("has_room", [True, False])
def test_local_workers_share_out_the_cores_unless_they_want_more_than_there_are(has_room):
    cores = os.sched_getaffinity(0)
    settings = Launch(workers=[2, 2], cpus_per_worker=1 if has_room else len(cores))
    first, second = launch(settings, lambda: everyones_cores)
    assert first | second == cores
    assert first & second == (set() if has_room and len(cores) > 1 else cores)
