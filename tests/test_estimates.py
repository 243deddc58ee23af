"""The rows of text, compressed or not, are estimated from a bounded sample."""

import bz2
import gzip
import io
import lzma
import zipfile
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from pipeline.dataset import Dataset
from pipeline.sources.tables import text
from tests.support.servers import serving
from tests.support.tables import write_files


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
        archive.writestr("edges.csv", content)
    return file.getvalue()


PACKERS = {
    "csv": bytes,
    "csv.gz": partial(gzip.compress, compresslevel=1),
    "csv.bz2": partial(bz2.compress, compresslevel=2),
    "csv.xz": partial(lzma.compress, preset=0),
    "csv.zst": partial(pa.compress, codec="zstd", asbytes=True),
    "csv.lz4": partial(pa.compress, codec="lz4", asbytes=True),
    "csv.zip": zipped,
}


@cache
def edges_text(rows):
    """Sorted, and between near nodes, so that both ids grow longer down the file."""
    sources, file = np.arange(rows) // 3, io.BytesIO()
    targets = sources + np.random.default_rng(0).integers(1000, size=rows)
    pyarrow.csv.write_csv(pa.table({"source": sources, "target": targets}), file)
    return file.getvalue()


def estimate(place, root):
    return Dataset(str(place), root, None).require_source().shape.edges


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_small_file_is_counted(toy, tmp_path, suffix):
    content = edges_text(30_000) + b"\n# The end\n"
    write_files(toy, **{f"edges.{suffix}": PACKERS[suffix](content)})
    assert estimate(toy, tmp_path / "root") == 30_000


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_large_file_is_estimated_from_a_sample(toy, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(text, "COUNTED_BYTES", 1 << 19)
    write_files(toy, **{f"edges.{suffix}": PACKERS[suffix](edges_text(400_000))})
    here = estimate(toy, tmp_path / "root")
    assert here == pytest.approx(400_000, rel=0.25)
    assert here != 400_000
    with serving(tmp_path) as server:
        assert estimate(f"{server.url}/toy", tmp_path / "root") == here
