"""Torch's optimisers, without their support for `torch.compile`.

That support imports the compiler on first use, which takes as long as importing torch does.
"""

import inspect
from typing import TypeVar, cast

import torch

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)

WRAPPED = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


def eager(kind: type[Optimizer]) -> type[Optimizer]:
    """A subclass with the same arithmetic and the same saved state."""
    methods = {name: inspect.unwrap(getattr(kind, name)) for name in WRAPPED}
    methods["step"] = torch.no_grad()(inspect.unwrap(kind.step))
    return cast(type[Optimizer], type(kind.__name__, (kind,), methods))
