"""Follows NaNs and infinities through a step, from the operator that makes each to where it ends.

Only one that reaches a loss, a gradient, a weight or an assert counts. An infinity that the code
spells out, or that a tensor holds from the start, may be a mask: if an operator makes a NaN of it,
that operator is the origin. This syncs at every operator, so it is for a retry's process alone.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from syncguard.base import layers, stacks, torch_private
from syncguard.base.patching import patched
from syncguard.base.stacks import Stack
from syncguard.cuda import dispatch
from syncguard.retry import labels
from syncguard.state import memory

FORWARD, BACKWARD, UPDATE = "forward", "backward", "update"
AFTER_THE_LOSS = (BACKWARD, UPDATE)
CUSTOM_KERNEL = "a custom kernel"
"""This stands for code that writes to a tensor with none of torch's operators, as Triton does."""
PYTHON_NUMBER = "a Python number"
"""This is the `Origin.holder` of a NaN that an operator got as a Python number, not a tensor."""
_NAN, _INFINITY = "a NaN", "an infinity"
_MOST_TRIALS = 8
_ARITHMETIC = re.compile(r"add|sub|mul|div|lerp|fused")
_ASSERTS = ("binary_cross_entropy", "_assert_async")
_COMPLAINT = re.compile(r"\b(nans?|infs?|infinity|(non-?)?finite|invalid numeric)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Origin:
    """An `Origin` says which operator, input or weight a NaN or an infinity came from."""

    value: str
    order: int = 0
    phase: str = FORWARD
    operator: str = ""
    stack: Stack = ()
    layer: str = ""
    dtype: str = ""
    holder: str = ""
    """This names the input, the weight or the mask that the value came from, if one did."""
    was_held: bool = False
    may_be_a_mask: bool = False
    is_joint: bool = False
    """The value needed another origin too, as the NaN of `inf - inf` does."""
    bad_rows: list[int] = field(default_factory=list)
    row_count: int = 0

    @property
    def is_from_the_batch(self) -> bool:
        """Return whether the NaN or infinity was already in the batch when the step began."""
        return self.was_held and self.holder.startswith("batch")

    @property
    def innocence(self) -> int:
        """Return a rank that is higher for an origin that is less likely to be at fault.

        An infinity in most rows may be a mask that is computed, as by `mask.log()`.
        """
        is_widespread = self.value == _INFINITY and 2 * len(self.bad_rows) > self.row_count > 1
        return max(3 * self.may_be_a_mask, 2 * self.is_joint, int(is_widespread))

    @property
    def precedence(self) -> tuple[int, int]:
        """Return a sort key that puts the likeliest cause first, among several origins.

        The batch comes after operators, since it may hold NaNs for the step to mask. A Python
        number comes last, since the retry gets it as the real step left it, perhaps spoilt.
        """
        if self.is_from_the_batch:
            return 1, self.order
        return 2 * (self.holder == PYTHON_NUMBER), self.order


class _Cause(NamedTuple):
    """A `_Cause` is the bad values in one tensor that have the same origin."""

    origin: Origin
    value: str
    tensor: torch.Tensor
    mask: torch.Tensor


_Shares = list[tuple[list[_Cause], torch.Tensor]]
"""A `_Shares` divides an operator's output among the causes of its bad values. Each pair is some
causes, and a mask of the elements that those causes alone can spoil."""


class Reached(BaseException):
    """This exception stops the step when a bad value gets to a loss, gradient, weight or assert.

    `origin` is None if it is unknown. `phase` may be later than the origin's phase, since a NaN
    that `torch.where` keeps out of the loss still reaches the gradients.
    """

    def __init__(self, origin: Origin | None, phase: str = FORWARD) -> None:
        self.origin, self.phase = origin, phase


class Tracer(torch_private.OperatorMode):
    """This dispatch mode follows each NaN and infinity from the operator that makes it."""

    def __init__(
        self,
        modules: Mapping[torch.nn.Module, str],
        inputs: Iterable[tuple[str, torch.Tensor]],
        often_bad: Collection[str] = (),
    ) -> None:
        """Prepare for one step. The inputs in `often_bad` are blamed after the others."""
        super().__init__()
        self._layers = {id(module): name for module, name in modules.items()}
        self._parameters = [each for module in modules for each in module.parameters(False)]
        self._origins: labels.Labels[Origin] = labels.Labels()
        self._last_finite: Any = WeakIdKeyDictionary()
        """This maps a storage to the origin to blame if a NaN appears in it without any torch
        operator writing to it."""
        self._forward: dict[int, tuple[Stack, str]] = {}
        self._order = 0
        self._has_gradients = False
        self.last_read: Origin | None = None
        """This is the origin of the latest float that Python read from a tensor, or None if that
        float was finite."""
        self.last_number: Origin | None = None
        """This is the origin of the latest one-element tensor that was not finite, such as a loss
        that the step tests."""
        self.last_input: Origin | None = None
        """This is the origin of the latest bad value that an operator was given, masks aside."""
        for module, name in modules.items():
            own = [*module.named_parameters(name, False), *module.named_buffers(name, False)]
            for path, tensor in own:
                self._hold(path, tensor)
        for path, tensor in inputs:
            self._hold(path, tensor, order=int(path in often_bad))

    def _hold(self, path: str, tensor: torch.Tensor, order: int = 0) -> None:
        if not non_finite_in(tensor):
            return
        for value, bad in ((_NAN, tensor.isnan()), (_INFINITY, tensor.isinf())):
            if bad.any():
                place = f"{path}{bad.nonzero()[0].tolist() or ''}"
                held = Origin(
                    value, order, holder=place, was_held=True, may_be_a_mask=value != _NAN
                )
                self._origins.assign(tensor, bad, _with_rows(held, tensor))

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        """Return where a tensor's NaN or infinity began, or None if it has none or is unknown."""
        causes = self._causes_in(tensor)
        return _likeliest(causes, non_finite_in(tensor)).origin if causes else None

    def _causes_in(self, tensor: torch.Tensor) -> list[_Cause]:
        """Return the known origins of a tensor's bad values."""
        if not (value := non_finite_in(tensor)):
            return []
        found = self._origins.found_in(tensor)
        if not found and (written := self._last_finite.get(tensor.untyped_storage())):
            self._order += 1
            made = replace(written, value=value, order=self._order, may_be_a_mask=value != _NAN)
            made = replace(made, holder=f"{CUSTOM_KERNEL}'s output") if value != _NAN else made
            made, bad = _with_rows(made, tensor), ~tensor.isfinite()
            self._origins.assign(tensor, bad, made)
            found = [(made, bad)]
        return [_Cause(origin, non_finite_in(tensor[mask]), tensor, mask) for origin, mask in found]

    def stop_at(self, tensors: Iterable[torch.Tensor | None], phase: str = FORWARD) -> None:
        if bad := [each for each in tensors if each is not None and non_finite_in(each)]:
            origins = filter(None, map(self.origin_of, bad))
            origin = min(origins, key=lambda each: each.precedence, default=None)
            # After one optimizer's step, what runs with no gradients may be the next forward pass.
            may_be_forward = origin is not None and (origin.phase, phase) == (UPDATE, FORWARD)
            if origin and may_be_forward and not any(map(non_finite_in, self._parameters)):
                origin = replace(origin, phase=FORWARD)
            raise Reached(origin, phase)

    def stop_at_weights(self) -> None:
        origins = filter(None, map(self.origin_of, self._parameters))
        if made := [each for each in origins if not (each.was_held or _is_written_mask(each))]:
            raise Reached(min(made, key=lambda each: each.precedence), UPDATE)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        backward = torch.autograd.backward

        def checked(tensors: Any, *args: Any, **kwargs: Any) -> None:
            with torch_private.no_modes():
                self.stop_at(torch_private.tensors_in(tensors))
            backward(tensors, *args, **kwargs)
            self._has_gradients = True
            with torch_private.no_modes():
                self.stop_at((each.grad for each in self._parameters), BACKWARD)

        with ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(patched(torch.autograd, "backward", checked))
            stack.enter_context(self)
            yield

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch_private.in_backward():  # autograd has made this operator's node already
            self._forward.setdefault(torch_private.next_node_number() - 1, self._here())
        if not dispatch.does_work(operator):
            result = operator(*args, **kwargs)
            if "empty" in dispatch.name_of(operator) and _has_floats(result):
                self._note_finite(operator, result.zero_())
            return result
        inputs = torch_private.tensors_in(args, kwargs)
        causes = [cause for tensor in inputs for cause in self._causes_in(tensor)]
        unmasked = (each.origin for each in causes if not each.origin.may_be_a_mask)
        self.last_input = next(unmasked, self.last_input)
        trials = _trials(operator, (args, kwargs), causes)
        finite = _where_all_are_finite(operator, inputs) if causes else None
        result = operator(*args, **kwargs)
        if isinstance(result, float):
            self.last_read = causes[0].origin if causes else None
        # An operator that returns nothing, such as a fused optimizer's, writes to its arguments.
        for index, output in enumerate(
            inputs if result is None else torch_private.tensors_in(result)
        ):
            if non_finite_in(output):
                others = [each for each in inputs if each is not output and result is not None]
                shares: _Shares = [] if finite is None else [([], finite.to(output.device))]
                shares += [
                    (own, outputs[index].isclose(output, 0, 0, equal_nan=True))
                    for own, outputs in trials
                    if (outputs[index].shape, outputs[index].dtype) == (output.shape, output.dtype)
                ]
                self._label(operator, (args, kwargs), output, shares, causes, others)
            elif _has_floats(output):
                self._note_finite(operator, output)
        return result

    def _label(
        self,
        operator: Any,
        arguments: Any,
        output: torch.Tensor,
        shares: _Shares,
        causes: list[_Cause],
        others: list[torch.Tensor],
    ) -> None:
        """Give each bad value of an operator's output its origin.

        Args:
            operator: The operator.
            arguments: Its positional and its keyword arguments.
            output: One of its outputs.
            shares: The first of these with an element gets it, and all of `causes` share the rest.
            causes: The origins of the bad values in its inputs.
            others: Its inputs, other than the output.
        """
        left = ~output.isfinite()
        for own, mask in (*shares, (causes, left)):
            if not (mask := mask & left).any():
                continue
            part, left = output.where(mask, 0), left & ~mask
            unseen = others if own is causes else []
            origin = self._explain(operator, arguments, non_finite_in(part), own, unseen)
            if origin is None:
                self._last_finite.pop(output.untyped_storage(), None)
            else:
                origin = origin if origin.row_count else _with_rows(origin, part)
                if own is causes and any(each for each, _ in shares):  # no trial gave this value
                    origin = replace(origin, is_joint=True)
                if output.numel() == 1 and not origin.may_be_a_mask:
                    self.last_number = origin
            self._origins.assign(output, mask, origin)

    def _note_finite(self, operator: Any, tensor: torch.Tensor) -> None:
        """Record the line at which a tensor was last finite, in case a custom kernel spoils it."""
        if tensor.nbytes == (storage := tensor.untyped_storage()).nbytes():
            self._last_finite[storage] = replace(self._made(operator, ""), operator=CUSTOM_KERNEL)

    def _explain(
        self,
        operator: Any,
        arguments: Any,
        value: str,
        causes: list[_Cause],
        others: list[torch.Tensor],
    ) -> Origin | None:
        if causes:
            cause = _likeliest(causes, value).origin
            if cause.may_be_a_mask and value == _NAN:
                made = replace(self._made(operator, value), holder=cause.holder)
                if not cause.holder.startswith("batch"):
                    return made
                return replace(made, bad_rows=cause.bad_rows, row_count=cause.row_count)
            if cause.stack or not cause.was_held:
                return cause
            made = self._made(operator, value)
            return replace(cause, operator=made.operator, stack=made.stack, layer=made.layer)
        unseen = set(map(non_finite_in, others))
        if _NAN in unseen:
            return None
        made, leaves = self._made(operator, value), torch_private.leaves_of(arguments)
        if any(isinstance(each, float) and math.isnan(each) for each in leaves):
            return self.last_read or replace(made, holder=PYTHON_NUMBER)
        is_spelled = any(isinstance(each, float) and math.isinf(each) for each in leaves)
        if value == _INFINITY and (is_spelled or _INFINITY in unseen):
            place = stacks.location(stacks.site_of("", made.stack))
            return replace(made, holder=f"the constant at {place}", may_be_a_mask=True)
        return made

    def _here(self) -> tuple[Stack, str]:
        return stacks.capture(), self._layers.get(layers.running_module(), "")

    def _made(self, operator: Any, value: str) -> Origin:
        self._order += 1
        name, (stack, layer), phase = dispatch.name_of(operator), self._here(), FORWARD
        if (node := torch_private.running_node()) is not None:
            name, phase = node[0], BACKWARD
            stack, layer = self._forward.get(node[1], (stack, layer))
        elif self._has_gradients and not torch.is_grad_enabled():
            phase = UPDATE
        return Origin(value, self._order, phase, name, stack, layer)


def _is_written_mask(origin: Origin) -> bool:
    """Return whether an infinity was only written into a weight, and is no result of arithmetic."""
    return origin.may_be_a_mask and not _ARITHMETIC.search(origin.operator)


def _likeliest(causes: list[_Cause], value: str) -> _Cause:
    """Return the cause that best explains a NaN or an infinity."""
    return min(causes, key=lambda c: (c.origin.innocence, c.value != value, c.origin.precedence))


def _where_all_are_finite(operator: Any, inputs: list[torch.Tensor]) -> torch.Tensor | None:
    """Return a mask of the elements at which all of a pointwise operator's inputs are finite.

    For any other operator, return None.
    """
    if torch.Tag.pointwise not in operator.tags:
        return None
    with suppress(RuntimeError):  # an `out=` of another shape
        return functools.reduce(
            torch.mul, (each.isfinite() for each in filter(_has_floats, inputs))
        )
    return None


def _trials(
    operator: Any, arguments: Any, causes: list[_Cause]
) -> list[tuple[list[_Cause], list[torch.Tensor]]]:
    """Run an operator once for each origin in its inputs, with only that origin's bad values.

    This returns the causes and the outputs of each trial, with the likeliest origin first. No trial
    runs unless there are several origins.
    """
    origins: list[Origin] = []
    for cause in sorted(causes, key=lambda c: (c.origin.innocence, c.origin.precedence)):
        if cause.origin not in origins:
            origins.append(cause.origin)
    if not (1 < len(origins) <= _MOST_TRIALS and _can_repeat(operator)):
        return []
    trials = []
    with suppress(RuntimeError):  # the stand-ins may not suit it
        for origin in origins:
            masks = [(each.tensor, each.mask) for each in causes if each.origin != origin]
            own = [each for each in causes if each.origin == origin]
            trials.append((own, labels.outputs_without(operator, arguments, masks)))
    return trials


def _can_repeat(operator: Any) -> bool:
    """Return whether an operator is safe to run again in a trial.

    It must be torch's own, draw no random numbers, and assert nothing about its floats.
    """
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    return operator.namespace == "aten" and not draws and dispatch.name_of(operator) not in _ASSERTS


def is_about_non_finite(error: BaseException) -> bool:
    """Return whether an error complains of a NaN or an infinity, as `torch.distributions` does."""
    return isinstance(error, Exception) and bool(_COMPLAINT.search(str(error)))


@contextmanager
def no_loss_scale() -> Iterator[None]:
    """Start each new gradient scaler at 1, since it would overflow on purpose to find its scale."""
    make = torch.amp.GradScaler.__init__

    @functools.wraps(make)
    def unscaled(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        make(scaler, *args, **kwargs)
        if scaler.is_enabled():
            scaler.load_state_dict({**scaler.state_dict(), "scale": 1.0})

    with patched(torch.amp.GradScaler, "__init__", unscaled):
        yield


def _has_floats(value: object) -> bool:
    is_dense = isinstance(value, torch.Tensor) and memory.is_dense(value)
    return is_dense and value.is_floating_point() and value.element_size() > 1  # type: ignore


def non_finite_in(tensor: torch.Tensor) -> str:
    """Return "a NaN" or "an infinity" if the tensor holds one, and otherwise an empty string."""
    if not _has_floats(tensor):
        return ""
    return "" if tensor.isfinite().all() else _NAN if tensor.isnan().any() else _INFINITY


def has_nan(tensor: torch.Tensor) -> bool:
    return non_finite_in(tensor) == _NAN


def rows_of(is_bad: torch.Tensor) -> tuple[list[int], int]:
    """Return the indices of the rows that hold a bad value, and the number of rows."""
    is_bad = torch.atleast_1d(is_bad)
    return is_bad.reshape(len(is_bad), -1).any(1).nonzero().flatten().tolist(), len(is_bad)


def _with_rows(origin: Origin, tensor: torch.Tensor) -> Origin:
    rows, count = rows_of(tensor.isnan() if origin.value == _NAN else tensor.isinf())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return replace(origin, bad_rows=rows, row_count=count, dtype=dtype)
