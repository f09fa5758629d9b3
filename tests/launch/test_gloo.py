import weakref

import torch
import torch.distributed as dist

from tests.teams import lone_team


def test_gloo_holds_no_tensor_once_a_worker_has_left():
    """One that it freed while Python was exiting would abort the process."""
    for _ in range(10):
        with lone_team() as team:
            dist.all_reduce(tensor := torch.ones(2**22), group=team.group, async_op=True)
            alive = weakref.ref(tensor)
            del tensor
        assert alive() is None
