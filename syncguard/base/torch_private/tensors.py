"""Wraps torch's private API for tensors, modules and the iterators of DataLoaders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import shared_cache
from torch.utils._pytree import tree_leaves, tree_map_only

_C: Any = torch._C
_SETS_SEVERAL_VERSIONS = torch.__version__ >= "2.7"
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""A tensor keeps its backward hooks in these attributes."""
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""A module keeps its parameters, buffers and children in these attributes."""
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
"""Every `nn.Module` has these attributes, before a subclass adds its own."""
MODULE_CALL = torch.nn.Module._call_impl.__code__
"""This is the code object that runs for each call of a module. Its frame's `self` is the module."""
LOADER_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
"""Every iterator of a DataLoader descends from the class of this name."""
LOADER_ASKS: tuple[Any, str] = (torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index")
"""This is the owner and name of the method with which a DataLoader's iterator takes a batch's
indices from its sampler."""


def leaves_of(value: Any) -> list[Any]:
    """Return the values inside nested tuples, lists and dicts."""
    return tree_leaves(value)


def tensors_in(*arguments: Any) -> list[torch.Tensor]:
    """Return the tensors among some arguments, however deeply they are nested."""
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of nested tuples, lists and dicts where `change` has replaced each tensor."""
    return tree_map_only(torch.Tensor, change, value)


def version(tensor: torch.Tensor) -> int | None:
    """Return how often a tensor was changed in place, or None for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, number: int) -> None:
    arguments = ((tensor,), (number,)) if _SETS_SEVERAL_VERSIONS else (tensor, number)
    _C._autograd._unsafe_set_version_counter(*arguments)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a sparse tensor of any layout, without coalescing it."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that a view was made from, or None if it is no view."""
    return tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    """Return a number that is the same for all the Python objects of one storage."""
    return storage._cdata


def exchanged_storages() -> list[torch.UntypedStorage]:
    """Return the live storages that `torch.multiprocessing` has sent or received.

    Of the GPU storages that it has sent, torch remembers only the latest in each allocator segment.
    """
    revive: Any = torch.UntypedStorage._new_with_weak_ptr
    storages = (revive(reference.cdata) for reference in list(shared_cache.values()))
    return [storage for storage in storages if storage is not None]


def wraps_tensors(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is of a subclass with its own dispatch, such as DTensor."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a tensor and, recursively, the tensors that it wraps, such as a DTensor's shard."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    inner = [getattr(tensor, name) for name in flatten(tensor)[0]] if flatten else []
    wrapped = (value for value in inner if isinstance(value, torch.Tensor))
    return [tensor, *(part for inner_tensor in wrapped for part in parts_of(inner_tensor))]


def largest_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the largest magnitude in each tensor, which is NaN if the tensor holds one."""
    return list(torch._foreach_norm(tensors, float("inf")))


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_all(tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(list(tensors))


def add_all(tensors: list[torch.Tensor], others: list[torch.Tensor] | list[float]) -> None:
    torch._foreach_add_(tensors, others)


def fused_adam(*tensors: torch.Tensor) -> None:
    """Launch fused Adam on a parameter, its gradient, its two averages and its step count."""
    parameter, gradient, average, square, step = ([tensor] for tensor in tensors)
    numbers: dict[str, Any] = {
        "lr": 0.1,
        "beta1": 0.9,
        "beta2": 0.9,
        "weight_decay": 0.0,
        "eps": 0.1,
    }
    torch._fused_adam_(
        parameter, gradient, average, square, [], step, amsgrad=False, maximize=False, **numbers
    )


def global_state() -> dict[str, object]:
    """Return torch's global hooks, modes and caches that any step may change, each with a label."""
    return {
        "global hooks": _global_hooks(),
        "cached parametrizations": torch.nn.utils.parametrize._cache,
        "dispatch modes": torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        "function modes": torch.overrides._get_current_function_mode_stack(),
    }


def _global_hooks() -> list[object]:
    """Return the tables of hooks that apply to every module or to every optimizer."""
    from torch.nn.modules import module
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return [
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        module._global_backward_pre_hooks,
        module._global_backward_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    ]


def batches_asked_for(iterator: Any) -> int:
    """Return how many batches a DataLoader's iterator has requested, prefetched ones included."""
    return int(getattr(iterator, "_send_idx", iterator._num_yielded))


def batches_returned(iterator: Any, is_iterable: bool) -> int:
    """Return how many batches a DataLoader's iterator has returned in its pass over the data."""
    count: int = iterator._num_yielded
    return count if is_iterable else getattr(iterator, "_rcvd_idx", count)


class LoaderSettings(NamedTuple):
    """`LoaderSettings` say how a loader's iterator makes its batches."""

    dataset: object
    collate: object
    is_iterable: bool
    is_batched: bool
    is_in_order: bool


def settings_of_loader(iterator: Any) -> LoaderSettings:
    return LoaderSettings(
        iterator._dataset,
        iterator._collate_fn,
        iterator._dataset_kind == torch.utils.data.dataloader._DatasetKind.Iterable,
        iterator._auto_collation,
        getattr(iterator, "_in_order", True),
    )
