"""Harmless NaNs and infinities may share a tensor with the one that spoils the loss."""

import pytest
import torch

from syncguard.retry.tracer import Reached, Tracer
from tests.harness import DEVICES


def padding_beside_a_zero(labels):
    return labels.log()[~labels.isnan()].sum()


def padding_beside_an_infinity(labels):
    return labels[~labels.isnan()].sum()


def mask_from_a_logarithm(labels):
    mask = torch.ones_like(labels).tril().log()
    return (labels.nan_to_num().exp() + mask).softmax(-1).sum()


def column_that_is_left_out(labels):
    counts = torch.arange(4, device=labels.device).float()
    return ((counts / counts) * labels.nan_to_num().sqrt())[:, 1:].sum()


def zero_prior_before_a_nan(labels):
    prior = (torch.arange(4, device=labels.device) != 1).float().log()
    return (prior + labels.nan_to_num().sqrt()).logsumexp(1).sum()


def in_place(labels):
    return labels.clone().sqrt_()[~labels.isnan()].sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("step", "value", "cause"),
    [
        (padding_beside_a_zero, 0, "log"),
        (padding_beside_an_infinity, torch.inf, "batch[2, 1]"),
        (mask_from_a_logarithm, 200, "exp"),
        (column_that_is_left_out, -1, "sqrt"),
        (zero_prior_before_a_nan, -1, "sqrt"),
        (in_place, -1, "sqrt_"),
    ],
)
def test_origin_is_that_of_the_value_which_reaches_the_loss(step, value, cause, device):
    labels = torch.ones(4, 4, device=device)
    labels[::2, 3], labels[2, 1] = torch.nan, value
    tracer = Tracer({}, [("batch", labels)])
    with tracer.tracing():
        loss = step(labels)
    with pytest.raises(Reached) as reached:
        tracer.stop_at([loss])
    origin = reached.value.origin
    assert (origin.holder or origin.operator, origin.bad_rows) == (cause, [2])


def test_overflow_in_every_row_is_not_taken_for_the_mask_beside_it():
    mask, tracer = torch.ones(4, 4), Tracer({}, [])
    mask[0, 0] = 0
    with tracer.tracing():
        loss = (torch.full((4, 4), 200.0).exp() + mask.log()).softmax(-1).sum()
    assert tracer.origin_of(loss).operator == "exp"


def test_infinite_learning_rate_is_no_mask():
    layer = torch.nn.Linear(2, 2)
    tracer = Tracer({layer: "layer"}, [])
    with tracer.tracing():
        layer(torch.ones(2)).sum().backward()
        torch.optim.SGD(layer.parameters(), torch.inf).step()
    with pytest.raises(Reached):
        tracer.stop_at_weights()
