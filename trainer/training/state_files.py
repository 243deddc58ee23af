"""Files of tensors and plain values, which load without running any pickled code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from hopmill.errors import InputError
from hopmill.files import replacing

FORMAT_VERSION = 1

State = dict[str, Any]


def save_state(path: Path, state: State) -> None:
    content = io.BytesIO()  # Torch would hide a failed write behind an error of its own.
    torch.save({"format_version": FORMAT_VERSION, **state}, content)
    with replacing(path) as file:
        file.write(content.getbuffer())


def load_state(path: Path) -> State:
    try:
        # torch.load reads the zip without checking its checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        state: State = torch.load(path, map_location="cpu", weights_only=True)
        version = state.pop("format_version")
    except Exception as error:  # A damaged zip or pickle can raise anything.
        raise InputError(
            f"{path} is damaged, or is not a Hopmill checkpoint. Delete it and repeat "
            "the `trainer fit` that made it."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has a newer format, version {version}. Upgrade Hopmill.")
    return state
