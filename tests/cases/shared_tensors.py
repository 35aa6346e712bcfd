"""Correct programs that share tensors between streams in awkward ways.

Each function returns a step, which takes the number of its iteration.
"""

import torch
import torch.nn.functional as F

ROWS, WIDTH = 512, 256


def beside(side, work, meanwhile):
    """Runs `work` on a side stream and `meanwhile` on the current one, and then joins the two."""
    main = torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        work()
    result = meanwhile()
    main.wait_stream(side)
    return result


def ones(*shape):
    return torch.ones(shape, device="cuda")


def _refills_one_half(read):
    pool, source = ones(2 * ROWS, WIDTH), torch.ones(ROWS, WIDTH).pin_memory()
    rows, side = torch.arange(ROWS, ROWS + 64, device="cuda"), torch.cuda.Stream()

    def refill():
        pool[:ROWS].copy_(source, non_blocking=True)

    return lambda _: beside(side, refill, lambda: read(pool, rows).sum())


def paged_cache():
    return _refills_one_half(lambda pool, rows: pool.index_select(0, rows))


def embedding_cache():
    return _refills_one_half(lambda pool, rows: F.embedding(rows, pool) + pool[rows])


def scatters_to_other_rows():
    return _refills_one_half(lambda pool, rows: pool.index_fill_(0, rows, 2)[ROWS:])


def flat_bucket():
    bucket, side = ones(2, ROWS * WIDTH), torch.cuda.Stream()
    return lambda _: beside(side, lambda: bucket[0].mul_(1), lambda: bucket[1].mul_(1).sum())


def interleaved_columns():
    table, side = ones(ROWS * WIDTH, 2), torch.cuda.Stream()
    return lambda _: beside(side, lambda: table[:, 0].fill_(2), lambda: table[:, 1].sum())


def halves_of_a_new_tensor():
    source, side = ones(ROWS, WIDTH), torch.cuda.Stream()
    low, high = torch.arange(2 * ROWS, device="cuda").chunk(2)

    def step(_):
        both = torch.empty(2 * ROWS, WIDTH, device="cuda")
        beside(
            side,
            lambda: both.index_copy_(0, low, source),
            lambda: both.index_copy_(0, high, source),
        )
        return both.sum()

    return step


def fused_optimizer_beside_a_prefetch():
    weights = [torch.nn.Parameter(ones(ROWS)) for _ in range(4)]
    optimizer, side = torch.optim.AdamW(weights, fused=True), torch.cuda.Stream()
    slot, source = ones(ROWS), torch.ones(ROWS).pin_memory()

    def step(_):
        optimizer.zero_grad()
        sum((each * slot).sum() for each in weights).backward()
        beside(side, lambda: slot.copy_(source, non_blocking=True), optimizer.step)

    return step


def two_readers_of_new_weights():
    inputs, side, kept = ones(ROWS, WIDTH), torch.cuda.Stream(), {}

    def step(_):
        weight = inputs.T * 0.5
        return beside(
            side, lambda: kept.update(other=inputs @ weight), lambda: (inputs @ weight).sum()
        )

    return step


def external_event_in_a_graph():
    inputs, outputs, side = ones(ROWS, WIDTH), ones(ROWS, WIDTH), torch.cuda.Stream()
    source, graph = torch.ones(ROWS, WIDTH).pin_memory(), torch.cuda.CUDAGraph()
    (filled := torch.cuda.Event(external=True)).record()
    torch.mul(inputs, 2, out=outputs)
    with torch.cuda.graph(graph):
        torch.cuda.current_stream().wait_event(filled)
        torch.mul(inputs, 2, out=outputs)

    def step(_):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            inputs.copy_(source, non_blocking=True)
            filled.record()
        graph.replay()
        return inputs.sum() + outputs.sum()

    return step


def polls_under_another_name():
    values, side = ones(ROWS, WIDTH), torch.cuda.Stream()

    def step(_):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.mul_(1)
            (done := torch.Event(device="cuda")).record()
        has_arrived = done.query
        while not has_arrived():
            pass
        return values.sum()

    return step


def one_line_over_streams():
    parts, sides = ones(3, ROWS, WIDTH), [torch.cuda.Stream() for _ in range(3)]

    def step(_):
        main = torch.cuda.current_stream()
        for side in sides:
            side.wait_stream(main)
        for side, part in zip(sides, parts, strict=True):
            with torch.cuda.stream(side):
                part.mul_(1)
        for side in sides:
            main.wait_stream(side)
        return parts.sum()

    return step


CASES = [
    paged_cache,
    embedding_cache,
    scatters_to_other_rows,
    flat_bucket,
    interleaved_columns,
    halves_of_a_new_tensor,
    fused_optimizer_beside_a_prefetch,
    two_readers_of_new_weights,
    external_event_in_a_graph,
    polls_under_another_name,
    one_line_over_streams,
]
