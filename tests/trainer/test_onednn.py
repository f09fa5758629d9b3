"""A product taken as a convolution gives what the plain one does, on any processor."""

import pytest
import torch
from torch.nn.functional import linear

from funnelrank.trainer.onednn import OneDnnProducts


def layer(rows):
    """The inputs and the matrix are runs of columns from wider ones, and so not contiguous."""
    random = torch.Generator().manual_seed(0)
    leaves = [torch.randn(*shape, generator=random).requires_grad_() for shape in ((rows, 50), (33, 50), (33,))]
    return leaves, (leaves[0][:, 3:40], leaves[1][:, 3:40], leaves[2])


def with_gradients(function, rows):
    leaves, arguments = layer(rows)
    with torch.profiler.profile() as profile:
        outputs = function(*arguments)
        results = [outputs, *torch.autograd.grad(outputs.sin().mean(), leaves)]
    return results, "aten::mkldnn_convolution" in {each.name for each in profile.events()}


def product(*arguments):
    with OneDnnProducts():
        return linear(*arguments)


@pytest.mark.parametrize(
    ("rows", "by_onednn"), [(512, True), (1040, True), (4096, True), (4112, True), (513, False), (16, False)]
)
def test_the_outputs_and_every_gradient_are_those_of_the_plain_product(rows, by_onednn):
    found, convolved = with_gradients(product, rows)
    assert convolved == by_onednn
    for ours, plain in zip(found, with_gradients(linear, rows)[0], strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4 * plain.abs().max().item())
