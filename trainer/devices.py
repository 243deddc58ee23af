"""Where the model runs, in what precision, and what else has room there."""

import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from hopmill.errors import HopmillError, InputError
from hopmill.progress import say

Loading = Literal["auto", "device", "background", "foreground"]

DEVICE_SHARE = 0.5  # Of its free memory, for data. The rest is for the steps.
# On a CPU the mapped files are nearly as fast as a copy, and the system can take their pages back.
CPU_COPY_BYTES = 256 * 10**6
WHEEL_GUIDE = "https://pytorch.org/get-started/locally"
# Of torch 2.13's wheels, only these have kernels below compute capability 7.5.
OLDER_CUDA_WHEELS = "https://download.pytorch.org/whl/cu126"
INFERENCE_ADVICE = (
    "The run is trained, and its batches are fixed. Use another --device, such as cpu."
)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else CUDA when it is present."""
    name = _default_device() if name is None else name
    try:
        # Some arithmetic, since making a tensor may run no kernel. Scores are summed in float64.
        (probe := torch.ones(1, dtype=torch.float64, device=name) + 1).cpu()
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        advice = _device_advice(str(error)) or "Try --device cpu."
        raise InputError(f"--device {name} cannot be used ({reason}). {advice}") from error


def _default_device() -> str:
    # With too old a driver, torch only warns, and then reports that there is no GPU.
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_available = torch.cuda.is_available()
    for warning in caught:
        reason = str(warning.message).split(". ")[0]
        message = f"{reason}. {_device_advice(reason) or ''}".rstrip()
        say(message if is_available else f"{message} Using the CPU.")
    return "cuda" if is_available else "cpu"


def _device_advice(error: str) -> str | None:
    """Advice for the failures that only torch's message tells apart."""
    version = str(torch.__version__).partition("+")[0]
    reinstall = f"pip install --force-reinstall torch=={version} --index-url {OLDER_CUDA_WHEELS}"
    if "driver on your system is too old" in error or "driver version is insufficient" in error:
        return (
            f"This wheel of torch needs a driver for CUDA {torch.version.cuda}. Update the driver, "
            f"or install a wheel for the CUDA that nvidia-smi shows. For CUDA 12: `{reinstall}`."
        )
    if "no kernel image" in error:
        return (
            "This wheel of torch has no kernels for this GPU. Choose another wheel at "
            f"{WHEEL_GUIDE}. Below compute capability 7.5, as on a V100 or P100: `{reinstall}`."
        )
    if "not compiled with CUDA" in error:
        return (
            f"This wheel of torch has no CUDA. Choose one that has at {WHEEL_GUIDE} or, if there "
            "is no GPU, give --device cpu."
        )
    if "float64" in error:
        return "The trainer scales and scores in float64, which it lacks. Use --device cpu."
    return None


def as_current(device: torch.device) -> torch.cuda.device:
    """Autocast and the optimisers ask after the current GPU, wherever the weights are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def choose_precision(name: str, device: torch.device, is_mixed_on_cpu: bool) -> str:
    """The name of a dtype. `auto` is mixed on a device that has hardware for it."""
    if name != "auto":
        return name
    if device.type == "cpu":
        return "bfloat16" if is_mixed_on_cpu and has_bfloat16() else "float32"
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"


def has_bfloat16() -> bool:
    """Whether the CPU multiplies it natively. Others emulate it, more slowly than float32."""
    return torch.cpu._is_avx512_bf16_supported()  # Every CPU with AMX has this too.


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
    """Turns running out of memory into an error that gives this advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Torch has an exception for this on CUDA, but only messages for the CPU and libraries.
        # cuBLAS says ALLOC_FAILED, and cuDNN 9 DEVICE_ALLOCATION_FAILED or HOST_ALLOCATION_FAILED.
        is_on_device = re.search(
            "out of memory|ALLOC_FAILED|(?<!HOST_)ALLOCATION_FAILED", str(error)
        )
        is_on_host = re.search("can't allocate|HOST_ALLOCATION_FAILED", str(error))
        if not (is_on_device or is_on_host or isinstance(error, MemoryError)):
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
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_device]


def set_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type == "cuda" and states[1:]:
        torch.cuda.set_rng_state(states[1], device)
