"""The SiLU that is compiled on a CPU is the exact one, to float32's precision."""

import math

import pytest
import torch

from funnelrank.models.activations import ACTIVATIONS


@pytest.fixture(scope="module")
def compiled():
    return torch.compile(ACTIVATIONS["silu"](), dynamic=True, fullgraph=True)


def with_slopes(function, inputs):
    outputs = function(inputs.requires_grad_())
    return outputs.detach(), *torch.autograd.grad(outputs.sum(), inputs)


def test_values_and_slopes_hold_near_zero_and_far_past_the_fitted_range(compiled):
    far = torch.logspace(1, 30, 300)
    inputs = torch.cat([torch.linspace(-20, 20, 100_001), far, -far])
    values, slopes = with_slopes(compiled, inputs.clone())
    exact_values, exact_slopes = with_slopes(torch.nn.functional.silu, inputs.double())
    assert ((values - exact_values).abs() <= 3e-7 * inputs.abs()).all()
    assert (slopes - exact_slopes).abs().max() < 4e-6


def test_what_is_not_finite_stays_so_and_the_step_can_be_dropped(compiled):
    values, _ = with_slopes(compiled, torch.tensor([math.nan, math.inf, -math.inf]).repeat(11))
    assert not values.isfinite().any()
