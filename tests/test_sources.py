"""One graph, saved and placed in many ways, gives one bundle."""

import codecs
import gzip
import io
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.sources import archives
from pipeline.sources.archives import FileBytes, zip_members
from pipeline.sources.npy import NpyTable
from pipeline.sources.tables import text as text_files
from tests.support.commands import ran
from tests.support.graphs import edit_text, random_graph
from tests.support.oracle import assert_bundle_matches

PAPERS = "ogbn-papers100M"


def zip_up(folder, path, method=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder.parent))
        archive.writestr("__MACOSX/toy/raw/._data.npz", b"\0\5\26\7")
    return path


@pytest.mark.parametrize("outer", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_binary_layout(hopmill, graph, tmp_path, order, compressed, outer):
    graph.labels = np.random.default_rng(0).integers(2, size=(graph.nodes, 5)).astype(float)
    graph.labels[graph.splits["test"][0]] = np.nan
    path = graph.write_binary(tmp_path / "toy", order, compressed)
    hopmill.run(path if outer is None else zip_up(path, tmp_path / "toy.zip", outer))
    assert_bundle_matches(hopmill.bundle(), graph)


@pytest.mark.parametrize("place", ["zip", "raw/papers100M-bin", "raw", ".", "flat", "both"])
def test_a_known_dataset_is_found_however_it_was_unpacked(hopmill, graph, raw, place):
    folder = hopmill.root / PAPERS
    if place in ("zip", "both"):
        zip_up(raw, folder / "raw" / "papers100M-bin.zip")
    if place != "zip":
        graph.write_binary(folder / {"flat": ".", "both": "raw/top"}.get(place, place))
    if place == "flat":
        shutil.move(folder / "split", folder / "raw")
    hopmill.run(PAPERS)
    assert_bundle_matches(hopmill.bundle(PAPERS), graph)


def test_a_raw_folder_that_is_a_link(hopmill, graph, raw, tmp_path):
    (tmp_path / "disk").mkdir()
    (raw / "raw").symlink_to(shutil.move(raw / "raw", tmp_path / "disk"))
    hopmill.run(raw)
    assert_bundle_matches(hopmill.bundle(), graph)


def test_a_known_name_given_by_name_brings_its_settings(hopmill, raw):
    assert hopmill.run(raw, "--name", "ogbn-products")["settings"]["neighbor2seq.hops"] == 7


def test_an_ingested_archive_is_not_opened_again(hopmill, graph, tmp_path, monkeypatch):
    archive = zip_up(graph.write_binary(tmp_path / "toy"), tmp_path / "toy.zip")
    hopmill.run(archive)
    monkeypatch.setattr(archives._Deflated, "_inflate", None)
    assert ran(hopmill.run(archive, settings={"neighbor2seq.hops": 2})) == ["neighbor2seq"]


SAVED_FORMS = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "CR": lambda text: text.replace(b"\n", b"\r"),
    "no last line end": lambda text: text.rstrip(),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n"),
    "lines of spaces": lambda text: b" \n" + text.replace(b"\n", b"\n \t\r\n") + b" ",
    "spaces": lambda text: text.replace(b",", b", ").replace(b"\n", b" \n"),
    "quotes": lambda text: b'"' + text.replace(b",", b'","').replace(b"\n", b'"\n"')[:-1],
    "floats": lambda text: b"".join(
        b",".join(b"%.18e" % float(field) for field in line.split(b",")) + b"\n"
        for line in text.splitlines()
    ),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_text_as_people_save_it(hopmill, graph, raw, form, monkeypatch):
    monkeypatch.setattr(text_files, "TEXT_BYTES", 257)  # Pieces then end at every kind of place.
    for path in raw.rglob("*.gz"):
        edit_text(path, SAVED_FORMS[form])
    hopmill.run(raw)
    assert_bundle_matches(hopmill.bundle(), graph)


def test_another_layout_of_the_same_graph_is_ingested_and_nothing_more(hopmill, graph, raw):
    hopmill.run(raw)
    for path in raw.rglob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert ran(hopmill.run(raw)) == ["ingest"]
    shutil.rmtree(raw)
    assert ran(hopmill.run(graph.write_binary(raw, "F"))) == ["ingest"]


@pytest.mark.parametrize("dtype", ["u1", "<i2", ">i4", "u8", "f2", ">f8"])
def test_any_numeric_type(hopmill, graph, tmp_path, dtype):
    graph.features = np.abs(graph.features * 9).round()
    typed = random_graph(0)
    typed.edges, typed.features, typed.labels = (
        values.astype(dtype) for values in (graph.edges, graph.features, graph.labels)
    )
    hopmill.run(typed.write_binary(tmp_path / "toy"))
    assert_bundle_matches(hopmill.bundle(), graph)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """A deflated array, stored by columns, in a zip that is itself deflated in a zip."""
    values = np.random.default_rng(0).integers(1000, size=(200_000, 12), dtype=np.int32)
    npz, path = io.BytesIO(), tmp_path_factory.mktemp("nested") / "outer.zip"
    np.savez_compressed(npz, values=np.asfortranarray(values))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner.npz", npz.getvalue())
    return values, lambda: zip_members(zip_members(FileBytes(path))["inner.npz"])["values.npy"]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 200_000), st.integers(0, 30_000)), max_size=3))
def test_any_rows_of_a_nested_archive_in_any_order(nested, reads):
    values, open_member = nested
    table = NpyTable(open_member())
    for start, count in reads:
        np.testing.assert_array_equal(table.read(start, start + count), values[start:][:count])


def test_an_array_stored_by_columns_is_inflated_at_most_twice(nested, monkeypatch):
    values, open_member = nested
    member, inflate, sizes = open_member(), archives._Deflated._inflate, []

    def counted(self, cursor, most):
        data = inflate(self, cursor, most)
        sizes.append(len(data) * (self is member))
        return data

    monkeypatch.setattr(archives._Deflated, "_inflate", counted)
    table = NpyTable(member)
    blocks = [table.read(start, start + 4096) for start in range(0, len(values), 4096)]
    np.testing.assert_array_equal(np.vstack(blocks), values)
    assert values.nbytes < sum(sizes) < 2 * values.nbytes
