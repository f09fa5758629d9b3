import os
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

from tests.teams import lone_team


def test_gloos_network_thread_alone_is_of_the_batch_class():
    with lone_team():
        threads = {int(each.name): (each / "comm").read_text().strip() for each in Path("/proc/self/task").iterdir()}
        quiet = {name for thread, name in threads.items() if os.sched_getscheduler(thread) == os.SCHED_BATCH}
    assert quiet == {"gloo_tcp_loop"}


def test_gloo_holds_no_tensor_once_a_worker_has_left():
    """One that it freed while Python was exiting would abort the process."""
    for _ in range(10):
        with lone_team() as team:
            dist.all_reduce(tensor := torch.ones(2**22), group=team.group, async_op=True)
            alive = weakref.ref(tensor)
            del tensor
        assert alive() is None
