"""A product taken as a convolution gives what the plain one does, on any processor."""

import pytest
import torch
from torch.nn.functional import linear

from funnelrank.models import products


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "_MKL_IS_SLOW", True)


def layer(rows):
    """The inputs and the matrix are runs of columns from wider ones, as a factored layer's are."""
    random = torch.Generator().manual_seed(0)
    leaves = [torch.randn(*shape, generator=random).requires_grad_() for shape in ((rows, 50), (33, 50), (33,))]
    return leaves, (leaves[0][:, 3:40], leaves[1][:, 3:40], leaves[2])


def with_gradients(function, rows):
    leaves, arguments = layer(rows)
    with torch.profiler.profile() as profile:
        outputs = function(*arguments)
        results = [outputs, *torch.autograd.grad(outputs.sin().mean(), leaves)]
    return results, "aten::mkldnn_convolution" in {each.name for each in profile.events()}


def added(inputs, weight, bias):
    return products.add_product(bias.repeat(len(inputs), 1), inputs, weight)


@pytest.mark.parametrize("function", [products.product, added])
@pytest.mark.parametrize(("rows", "by_onednn"), [(512, True), (1040, True), (513, False), (16, False)])
def test_the_outputs_and_every_gradient_are_those_of_the_plain_product(function, rows, by_onednn):
    found, convolved = with_gradients(function, rows)
    assert convolved == by_onednn
    for ours, plain in zip(found, with_gradients(linear, rows)[0], strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4 * plain.abs().max().item())


@pytest.mark.parametrize("rows", [512, 513])
def test_the_transposed_product_is_the_plain_one(rows):
    inputs = layer(rows)[0][0].detach()
    left, right = inputs[:, 3:40], inputs[:, 10:43]
    torch.testing.assert_close(products.transposed_product(left, right), left.T @ right, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_product_takes_any_number_of_rows():
    with torch.no_grad():
        traced = torch.jit.trace(products.product, layer(512)[1], check_trace=False)
        torch.testing.assert_close(traced(*layer(3)[1]), linear(*layer(3)[1]))
