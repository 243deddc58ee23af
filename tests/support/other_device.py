"""Runs `trainer` once for each line of standard input, with one more device: `other`.

It is a mock, whose tensors are CPU tensors in a wrapper. As on a GPU, they cannot be mixed with the
CPU's or read by NumPy, so it finds a tensor in the wrong place on any machine. It knows nothing of
streams, pinned memory or CUDA's kernels. A backend stays registered for good, and so this is a
process of its own.
"""

import shlex
import sys

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trainer.cli import main
from trainer.training import loop

_setup_privateuseone_for_python_backend("other")
DEVICE, aten = torch.device("other", 0), torch.ops.aten
TRANSFERS = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        self.inner = inner
        return self

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), keywords=None):
        keywords = keywords or {}
        checked = (arguments[0], arguments[2:]) if operation in INDEXING else (arguments, keywords)
        if operation not in TRANSFERS:
            for each in tree_leaves(checked):
                is_on_cpu = isinstance(each, torch.Tensor) and not isinstance(each, cls)
                assert not (is_on_cpu and each.ndim), f"{operation} got tensors on two devices"
        stays = torch.device(keywords.get("device") or DEVICE).type == DEVICE.type
        plain, named = tree_map_only(cls, lambda each: each.inner, (arguments, keywords))
        result = operation(*plain, **named | ({"device": "cpu"} if "device" in named else {}))
        if not stays or (operation is aten.copy_.default and not isinstance(arguments[0], cls)):
            return result
        wrapped = tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(operation, arguments, keywords, wrapped)


def register_factory(library, operation):
    def make(*arguments, **keywords):
        return Wrapped(operation(*arguments, **keywords | {"device": "cpu"}))

    library.impl(operation, make, "PrivateUse1")


def copy_from(source, destination, non_blocking=False):
    """What `torch.tensor(..., device=)` calls."""
    destination.inner.copy_(source)
    return destination


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        register_factory(library, factory)
    for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        register_factory(library, factory)
    library.impl(aten._copy_from.default, copy_from, "PrivateUse1")
    torch.other.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    loop.SAVE_INTERVAL_S = float("inf")  # Its tensors cannot be saved.
    for line in sys.stdin:
        main(shlex.split(line), standalone_mode=False)
