"""`pipeline inspect` prints the schema that a run follows, from a sample of bounded size."""

import shutil

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.commands.inspect import inspect
from pipeline.sources import archives, remote
from pipeline.sources.tables import parquet
from tests.support.graphs import REAL_GRAPHS
from tests.support.tables import assert_inspection_gives_the_same, manifest_of, write_files

WHOLE_CHUNKS = {"store.chunk_bytes": "16MiB"}


def test_each_column_has_its_role_and_some_values_and_nothing_runs(hopmill, toy):
    write_files(
        toy,
        nodes_csv="Weekly export\nID;name;age;Label\na;Ann;30,5;ok\nb;Bo;41;fraud\n",
        edges_tsv="src\tdst\tamount\na\tb\t7\n",
    )
    printed = hopmill.invoke("pipeline", "inspect", "--dataset", toy).stdout
    nodes, edges = (yaml.safe_load(printed)[table] for table in ("nodes", "edges"))
    dialect = {"files": "nodes.csv", "separator": ";", "header_line": 2, "decimal": ","}
    roles = {"id": "ID", "label": "Label", "features": ["age"], "ignore": ["name"]}
    assert nodes.items() >= (dialect | roles).items()
    assert edges.items() >= {"separator": "tab", "source": "src", "features": ["amount"]}.items()
    assert "- name  # 'Ann', 'Bo'" in printed
    assert "labels: none  # no separate labels table; taken from 'nodes.csv'" in printed
    assert "split: none  # no separate split table\n" in printed
    assert not hopmill.root.exists()


def test_a_missing_label_has_a_hint_and_an_estimate_is_rounded(hopmill, toy):
    edges = "source,target\n" + "a,b\n" * 523_195
    write_files(toy, nodes_csv="id,banned\na,0\nb,1\n", edges_csv=edges)
    printed = hopmill.invoke("pipeline", "inspect", "--dataset", toy).stdout
    assert "  label: none  # to train a model, name the column" in printed
    assert "edges.csv  # about 520,000 rows" in printed


@pytest.mark.parametrize(("old", "new"), [("    - f1 ", "#"), ("edges:", "  ignore: f1\nedges:")])
def test_an_edit_of_it_is_followed(hopmill, tables, toy, old, new):
    printed = hopmill.invoke("pipeline", "inspect", "--dataset", tables.write(toy)).stdout
    hopmill.run(write_files(toy, dataset_yaml=printed.replace(old, new)))
    assert manifest_of(hopmill.bundle())["feature_names"] == ["f0", "f2"]


NAMES = st.sampled_from(
    ["none", "0", "-1", "yes", "a: b", "#", "[x]", "'", "é", "a\nb", "\x85", "~"]
)


@settings(max_examples=25)
@given(st.lists(NAMES, min_size=1, max_size=4, unique=True))
def test_any_name_is_found_again(tmp_path_factory, names):
    folder = write_files(tmp_path_factory.mktemp("toy"), edges_csv="source,target\na,b\n")
    pd.DataFrame({"id": ["a", "b"]} | dict.fromkeys(names, 0.5)).to_parquet(
        folder / "nodes.parquet"
    )
    printed = inspect(str(folder), folder / "root", None)
    assert len(yaml.safe_load(printed)["nodes"]["features"]) == len(names)
    write_files(folder, dataset_yaml=printed)
    assert inspect(str(folder), folder / "root", None) == printed


def test_cells_that_python_cannot_hold_are_shown(hopmill, toy):
    broken = pa.array([b"\xff", b"b"]).view(pa.string())
    times = pa.array([2**62, 1], pa.timestamp("us", "UTC"))
    table = pa.table({"id": ["a", "b"], "x": [1, 2], "note": broken, "seen": times})
    pq.write_table(table, write_files(toy, edges_csv="source,target\na,b\n") / "nodes.parquet")
    printed = hopmill.invoke("pipeline", "inspect", "--dataset", toy).stdout
    nodes = yaml.safe_load(printed)["nodes"]
    assert (nodes["ignore"], nodes["dates"]) == (["note"], ["seen"])


def test_a_layout_with_nothing_to_infer_still_takes_settings(hopmill, raw):
    hopmill.run(raw)
    assert assert_inspection_gives_the_same(hopmill, raw) == {"layout": "fixed"}
    write_files(raw, dataset_yaml="layout: fixed\nsettings: {neighbor2seq: {hops: 1}}")
    assert hopmill.run(raw)["settings"]["neighbor2seq.hops"] == 1


@pytest.mark.parametrize("name", ["tables/bitcoin-otc", "as-published/planetoid-cora"])
def test_real_graphs_by_their_printed_schema(hopmill, toy, name):
    if not (folder := REAL_GRAPHS.parent / name).is_dir():
        pytest.skip(f"the real graphs are not in {folder.parent}")
    shutil.copytree(folder, toy, copy_function=shutil.copyfile).chmod(0o755)
    hopmill.run(toy, settings=WHOLE_CHUNKS)
    assert_inspection_gives_the_same(hopmill, toy, settings=WHOLE_CHUNKS)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_a_sample_is_read(hopmill, toy, suffix, monkeypatch):
    rng, sizes = np.random.default_rng(0), []
    nodes = pd.DataFrame(
        {"id": range(4000), "x": 1, "notes": [rng.bytes(5000).hex() for _ in range(4000)]}
    )
    write_files(toy, edges_csv="source,target\n0,1\n")
    options = {"write_batch_size": 64} if suffix == "parquet" else {}
    getattr(nodes, f"to_{suffix}")(path := toy / f"nodes.{suffix}", index=False, **options)
    read_into = archives.FileBytes.read_into
    monkeypatch.setattr(
        archives.FileBytes,
        "read_into",
        lambda file, offset, buffer: (
            sizes.append(offset + len(buffer)),
            read_into(file, offset, buffer),
        ),
    )
    hopmill.invoke("pipeline", "inspect", "--dataset", toy)
    size_bytes = path.stat().st_size
    assert not [end for end in sizes if 0.2 * size_bytes < end < 0.9 * size_bytes]


@pytest.mark.parametrize("buffer_bytes", [1 << 13, 1 << 17], ids=["large chunks", "small chunks"])
def test_a_wide_parquet_file_at_a_url_is_fetched_about_once(
    hopmill, toy, tmp_path, monkeypatch, buffer_bytes
):
    """Its row groups are far larger than all the windows that are kept."""
    monkeypatch.setattr(remote, "WINDOW_BYTES", 1 << 13)
    monkeypatch.setattr(parquet, "BUFFER_BYTES", buffer_bytes)
    monkeypatch.setattr(parquet, "MAX_BATCH_ROWS", 256)
    values = np.random.default_rng(0).normal(size=(24, 5000))
    table = pa.table({"id": range(5000), **{f"x{at}": each for at, each in enumerate(values)}})
    path = write_files(toy, edges_csv="source,target\n0,1\n") / "nodes.parquet"
    pq.write_table(
        table, path, 3000, use_dictionary=False, data_page_size=2048, write_batch_size=64
    )
    url, sizes, fetch = f"memory://{tmp_path.name}/toy", [], remote._fetch
    for file in toy.iterdir():
        fsspec.filesystem("memory").pipe(f"{url}/{file.name}", file.read_bytes())

    def counting(*arguments):
        sizes.append(len(data := fetch(*arguments)))
        return data

    monkeypatch.setattr(remote, "_fetch", counting)
    hopmill.run(url, "--stage", "ingest", settings={"store.chunk_bytes": "64KiB"})
    assert 0.9 < sum(sizes) / path.stat().st_size < 2
