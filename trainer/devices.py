"""Where the model runs, in what precision, and what else has room there."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hopmill.errors import HopmillError, InputError
from trainer.config import Loading

DEVICE_SHARE = 0.5  # Of its free memory, for data. The rest is for the steps.
# On a CPU the mapped files are nearly as fast as a copy, and the system can take their pages back.
CPU_COPY_BYTES = 256 * 10**6
INFERENCE_ADVICE = (
    "The run is trained, and its batches are fixed. Use another --device, such as cpu."
)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else CUDA when it is present."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        (probe := torch.zeros(1, device=name)).cpu()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"--device {name} cannot be used ({reason}). Try --device cpu.") from error


def as_current(device: torch.device) -> torch.cuda.device:
    """Autocast and the optimisers ask after the current GPU, wherever the weights are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """`auto` is mixed on a CUDA device that has hardware for it."""
    if name == "auto":
        generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
        name = "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]


def should_keep(size_bytes: int, device: torch.device, loading: Loading) -> bool:
    """Whether data of this size is to be copied to the device once, and stay there."""
    if loading != "auto":
        return loading == "device"
    if device.type != "cuda":
        return size_bytes <= CPU_COPY_BYTES
    torch.cuda.empty_cache()  # What an earlier seed or trial has freed counts as free.
    return bool(size_bytes <= DEVICE_SHARE * torch.cuda.mem_get_info(device)[0])


@contextmanager
def explaining_memory(device: torch.device, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Torch has a class for this on CUDA, and on the CPU only the words.
        is_on_device = re.search("out of memory|ALLOC_FAILED", str(error))
        if not (is_on_device or isinstance(error, MemoryError) or "can't allocate" in str(error)):
            raise
        raise DeviceMemoryError(
            f"Out of memory on {device if is_on_device else 'cpu'}. {advice}"
        ) from error


class DeviceMemoryError(HopmillError):
    pass


def describe_hardware(device: torch.device) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_cuda else str(device),
        "peak_device_bytes": torch.cuda.max_memory_reserved(device) if is_cuda else None,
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
