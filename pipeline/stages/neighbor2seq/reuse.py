"""Takes the hops from a bundle that has them already: one with more hops, or other labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hopmill.bundle import MANIFEST_NAME, read_manifest
from hopmill.errors import InputError
from pipeline.engine.bundles import REPLACED_PREFIX, BundleArray, BundleWriter, Donor
from pipeline.sources.archives import FileBytes
from pipeline.sources.npy import NpyTable

MASS_BLOCK_ROWS = 1 << 16
DONORS_MASS = ".hop_mass.npy"


def find_donors(bundles: Path, hops_fingerprint: str, hops: int) -> Iterator[Donor]:
    """One that was replaced by a run that has not ended counts too, as that may be a mistake."""
    for path in (*sorted(bundles.glob("hops*")), *sorted(bundles.glob(f"{REPLACED_PREFIX}hops*"))):
        try:
            manifest = read_manifest(path / MANIFEST_NAME)
        except InputError:
            continue
        is_same = manifest.hops_fingerprint == hops_fingerprint
        if is_same and manifest.settings["neighbor2seq.hops"] >= hops:
            yield Donor(path, manifest)


def adopt_hops(writer: BundleWriter, donor: Donor, hops: int) -> dict[str, BundleArray] | None:
    """Returns the mass, which is left to write, or None if the donor has proved damaged."""
    wanted = [f"hop_{hop}{ending}.npy" for hop in range(hops + 1) for ending in ("", "_exponent")]
    names = [name for name in (*wanted, "column_exponent.npy") if name in donor.manifest.files]
    if not writer.adopt(donor, {DONORS_MASS: "hop_mass.npy"} | {name: name for name in names}):
        return None
    return adopted_mass(writer, hops)


def adopted_mass(writer: BundleWriter, hops: int) -> dict[str, BundleArray]:
    table = NpyTable(FileBytes(writer.staged(DONORS_MASS)))

    def mass(block: int) -> Iterator[NDArray[Any]]:
        own = NpyTable(FileBytes(writer.staged(DONORS_MASS)))  # Other links may have come since.
        yield own.read(block * MASS_BLOCK_ROWS, (block + 1) * MASS_BLOCK_ROWS)[:, : hops + 1]

    block_rows = np.diff([*range(0, table.rows, MASS_BLOCK_ROWS), table.rows]).tolist()
    return {"hop_mass": BundleArray("float32", (hops + 1,), block_rows, mass)}
