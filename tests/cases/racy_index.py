"""A race that would give a Triton kernel bad indices if its side stream were delayed."""

import time

import torch
import triton
import triton.language as tl

SIZE = 2048


@triton.jit
def look_up(ids, table, result, address_of_count, SIZE: tl.constexpr):
    """Counts bad indices and passes over them. A real one would fault the GPU."""
    places = tl.arange(0, SIZE)
    rows = tl.load(ids + places)
    is_good = rows < SIZE
    counter = address_of_count.to(tl.pointer_type(tl.int32))
    tl.atomic_add(counter, tl.sum(tl.where(is_good, 0, 1), 0))
    tl.store(result + places, tl.load(table + rows, mask=is_good, other=0.0))


def step_and_count(fixed):
    """Returns the step, and a count of the bad indices, which no rollback can reach."""
    good, ids = (torch.arange(SIZE, device="cuda") for _ in range(2))
    table, result = (torch.ones(SIZE, device="cuda") for _ in range(2))
    side, count = torch.cuda.Stream(), torch.zeros(1, dtype=torch.int32, device="cuda")
    address_of_count = count.data_ptr()

    def step(_):
        main = torch.cuda.current_stream()
        ids.fill_(1 << 40)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            ids.copy_(good)  # culprit
        time.sleep(0.002)  # real steps are lucky
        if fixed:
            main.wait_stream(side)
        look_up[(1,)](ids, table, result, address_of_count, SIZE=SIZE)  # culprit
        main.wait_stream(side)
        return result.sum()

    step(0)
    count.zero_()
    return step, count
