"""Triton kernels whose results depend on more than their inputs. Only GPU tests import this."""

import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def add_up(values, totals, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.atomic_add(totals + places, tl.load(values + tl.program_id(0) * BLOCK + places))


def summed_with_atomics(values):
    totals = torch.zeros(BLOCK, device="cuda")
    add_up[(len(values) // BLOCK,)](values, totals, BLOCK)  # culprit
    return totals * 2  # culprit


@triton.jit
def double(values, result, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + places, 2 * tl.load(values + places, places < count), places < count)


def doubled_and_summed(values, fixed):
    result = torch.empty_like(values)  # culprit
    blocks = len(values) // BLOCK + fixed
    double[(blocks,)](values, result, len(values), BLOCK)
    return result.sum()
