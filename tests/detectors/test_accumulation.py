import pytest
import torch

import syncguard


class Wrapper(torch.optim.Optimizer):
    """It skips the base class's constructor, as torchao's and accelerate's do."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters)

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()


OPTIMIZERS = {
    "plain": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "wrapper": Wrapper,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("every", [1, 2, 3, 8, 16])
def test_an_early_check_replays_the_optimizer(every, kind):
    model = torch.nn.Linear(4, 1)
    optimizer, replayed = OPTIMIZERS[kind](model.parameters()), set()

    def step(number):
        model(torch.ones(4)).backward()
        if not number % every:
            optimizer.step()
            optimizer.zero_grad()
        if syncguard.is_replaying():
            replayed.add(number)

    with syncguard.Guard(budget=1e-9, exclude=[replayed]) as guard:
        step = guard.wrap(step)
        for number in range(1, 65):
            step(number)
    assert any(not number % every for number in replayed) and len(replayed) <= 4
    assert not guard.report._coverage.stood_down
