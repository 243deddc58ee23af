"""Takes the hops from a bundle that has them already: one with more hops, or other labels."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.errors import InputError
from pipeline.engine.bundles import BundleArray, BundleWriter
from pipeline.engine.stage import Phase
from pipeline.sources.archives import FileBytes
from pipeline.sources.npy import NpyTable
from trainer.bundle import Bundle

MASS_BLOCK_ROWS = 1 << 16
DONORS_MASS = ".hop_mass.npy"


def find_donor(bundles: Path, hops_fingerprint: str, hops: int) -> Bundle | None:
    for path in sorted(bundles.glob("hops*")):
        with suppress(InputError):
            manifest = (bundle := Bundle(path)).manifest
            is_same = manifest.hops_fingerprint == hops_fingerprint
            if is_same and manifest.settings["neighbor2seq.hops"] >= hops:
                return bundle
    return None


def adopt_hops(
    writer: BundleWriter, donor: Bundle, hops: int
) -> Generator[Phase, None, dict[str, BundleArray] | None]:
    """Returns the mass, which is left to write, or None if the donor has proved damaged."""
    wanted = [f"hop_{hop}{ending}.npy" for hop in range(hops + 1) for ending in ("", "_exponent")]
    names = [name for name in (*wanted, "column_exponent.npy") if name in donor.manifest.files]
    if not (yield from writer.adopt(donor, {DONORS_MASS: "hop_mass.npy"} | {n: n for n in names})):
        return None

    def mass(block: int) -> Iterator[NDArray[Any]]:
        table = NpyTable(FileBytes(writer.staged(DONORS_MASS)))
        yield table.read(block * MASS_BLOCK_ROWS, (block + 1) * MASS_BLOCK_ROWS)[:, : hops + 1]

    rows = donor.manifest.files["hop_mass.npy"].shape[0]
    block_rows = np.diff([*range(0, rows, MASS_BLOCK_ROWS), rows]).tolist()
    return {"hop_mass": BundleArray("float32", (hops + 1,), block_rows, mass)}
