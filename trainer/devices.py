"""Where the model runs."""

import platform
from typing import Any

import torch

from hopmill.errors import InputError


def choose_device(name: str | None) -> torch.device:
    """The named device, or else CUDA when it is present."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"--device {name} cannot be used ({reason}). Try --device cpu.") from error


def describe_hardware(device: torch.device) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_cuda else str(device),
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def random_states(device: torch.device) -> list[torch.Tensor]:
    """The CPU's, and the device's if it is CUDA."""
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *own]


def set_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type == "cuda" and states[1:]:
        torch.cuda.set_rng_state(states[1], device)
