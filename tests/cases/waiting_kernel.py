"""A correct step whose kernel waits for a flag that a later launch sets. It needs Triton.

Tensor-parallel matrix products overlap with their all-gather in this way.
"""

import torch
import triton
import triton.language as tl

SIZE = 4096


@triton.jit
def consume(flag, buffer, result, address_of_count, SIZE: tl.constexpr):
    """Gives up after about half a second, and counts that. A real one would spin for ever."""
    spins = 0
    seen = tl.atomic_add(flag, 0)
    while (seen == 0) & (spins < 1_000_000):
        seen = tl.atomic_add(flag, 0)
        spins += 1
    tl.atomic_add(address_of_count.to(tl.pointer_type(tl.int32)), (seen == 0).to(tl.int32))
    places = tl.arange(0, SIZE)
    tl.store(result + places, tl.load(buffer + places, volatile=True))


def step_and_count():
    """Returns the step, and a count of the launches that gave up, which no rollback can reach."""
    buffer, result, source = (torch.ones(SIZE, device="cuda") for _ in range(3))
    flag, count = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
    side, address_of_count = torch.cuda.Stream(priority=-1), count.data_ptr()

    def step(_):
        main = torch.cuda.current_stream()
        flag.fill_(0)
        side.wait_stream(main)
        consume[(1,)](flag, buffer, result, address_of_count, SIZE=SIZE)
        with torch.cuda.stream(side):
            buffer.copy_(source)
            flag.fill_(1)
        main.wait_stream(side)
        return result.sum()

    step(0)  # loading a kernel may wait for the GPU
    count.zero_()
    return step, count
