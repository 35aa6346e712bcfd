"""The CPU operators that are watched give what they give unwatched."""

import itertools
import operator

import torch
import torch.nn.functional as F

from syncguard.cuda import kernel_overrides
from syncguard.detectors.recordings.host_accesses import OPERATORS, HostAccesses
from tests.harness import digest, seed

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]
COMPARISONS = [operator.eq, operator.ne, operator.gt, operator.ge, operator.lt, operator.le]
METHODS = """nonzero sum mean max min amax amin argmax argmin any all var std norm sigmoid tanh
    exp log sqrt round neg square zero_ normal_ uniform_"""


def outcome(function, *args):
    try:
        result = function(*(each.clone() if torch.is_tensor(each) else each for each in args))
    except (RuntimeError, NotImplementedError) as error:
        return str(error).partition("\n")[0]
    return result, result.stride() if torch.is_tensor(result) else None


def computed():
    seed()
    x = torch.rand(4, 6).T
    tensors = [x, x.half(), x.mul(9).int(), x > 0.5, x[0, 0].clone(), x[0, 0].bfloat16()]
    operands = [*tensors, 3, 0.1, True, 2j]
    functions = [*ARITHMETIC, *IN_PLACE, *COMPARISONS, lambda a, b: b - a]
    results = [outcome(*each) for each in itertools.product(functions, tensors, operands)]
    results += [outcome(getattr(torch.Tensor, name), x) for name in METHODS.split()]
    weight = torch.rand(4, 4, requires_grad=True)
    logits = F.linear(x, weight, weight[0]) @ weight
    loss = F.cross_entropy(logits, torch.arange(6) % 4) + F.mse_loss(logits.softmax(1), x)
    (loss + F.binary_cross_entropy(logits.sigmoid(), x)).backward()
    return [
        *results,
        weight.grad,
        torch.add(x, 2, alpha=3),
        torch.cat([x, x], 1).topk(2),
        (x.max(1), x.min(0), x.sort(), x.cumsum(0), x.clamp(0.2), x[None].bmm(x.T[None])),
        (x.sum().item(), torch.equal(x, x), x.clone().fill_(2), torch.arange(3).bincount()),
        torch.where(x > 0.5, 1.0, x),
    ]


def test_every_watched_operator_is_reached_and_unchanged():
    expected, reached = digest(computed()), set()

    class Counting(HostAccesses):
        def _handle(self, operator, args, kernel):
            reached.add(operator)
            return super()._handle(operator, args, kernel)

    watch = Counting()
    try:
        assert digest(computed()) == expected
    finally:
        watch.close()
    assert reached == set(OPERATORS)
    assert not any(kernel_overrides._handlers.values())
