import os
from pathlib import Path

from tests.teams import lone_team


def test_gloos_network_thread_alone_is_of_the_batch_class():
    with lone_team():
        threads = {int(each.name): (each / "comm").read_text().strip() for each in Path("/proc/self/task").iterdir()}
        quiet = {name for thread, name in threads.items() if os.sched_getscheduler(thread) == os.SCHED_BATCH}
    assert quiet == {"gloo_tcp_loop"}
