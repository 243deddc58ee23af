"""Datasets at a URL: on an S3 server and a web server, both on loopback."""

import sys

import pytest
import s3fs
from moto.server import ThreadedMotoServer

from pipeline.sources import remote
from tests.support.commands import ran
from tests.support.layouts import write_zarr
from tests.support.oracle import assert_bundle_matches
from tests.support.servers import serving
from tests.support.tables import assert_tables_match, write_files


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(remote, "WINDOW_BYTES", 1500)


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        system = s3fs.S3FileSystem(skip_instance_cache=True)
        system.mkdir("graphs")
        yield system
    server.stop()


@pytest.fixture
def upload(s3, tmp_path):
    def put(folder):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            s3.pipe(f"graphs/{tmp_path.name}/toy/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://graphs/{tmp_path.name}/toy"

    return put


def test_tables_on_s3_go_by_their_etags(hopmill, small_graph, tables, toy, upload):
    toy.mkdir()
    tables.nodes.to_parquet(toy / "nodes", partition_cols=["label"])
    tables.edges.to_csv(toy / "edges.csv.gz", index=False)
    hopmill.run(url := upload(toy))
    assert_tables_match(hopmill.bundle(), small_graph)
    upload(toy)
    assert ran(hopmill.run(url + "/")) == ran(hopmill.run("toy")) == []

    tables.edges[:-9].to_csv(toy / "edges.csv.gz", index=False)
    small_graph.edges = small_graph.edges[:-9]
    hopmill.run(upload(toy))
    assert_tables_match(hopmill.bundle(), small_graph)


@pytest.mark.parametrize("layout", ["zarr", "ogb"])
def test_other_layouts_on_s3(hopmill, small_graph, toy, upload, layout):
    raw = write_zarr(small_graph, toy) if layout == "zarr" else small_graph.write_binary(toy)
    hopmill.run(upload(raw), settings={"neighbor2seq.rows": "split"})
    assert_bundle_matches(hopmill.bundle(), small_graph)


def test_a_local_description_of_files_on_s3(hopmill, small_graph, tables, toy, tmp_path, upload):
    url = upload(tables.write(toy))
    hopmill.run(write_files(tmp_path, toy_yaml=f"folder: {url}") / "toy.yaml")
    assert_tables_match(hopmill.bundle(), small_graph)


def test_a_file_that_changes_on_s3_during_ingest(tables, toy, upload):
    file = remote.open_url(upload(tables.write(toy)) + "/nodes.csv")
    assert file.read(0, 9) == b"id,label,"
    tables.nodes = tables.nodes[::-1]
    upload(tables.write(toy))
    with pytest.raises(remote.ChangedFileError):
        file.read(2000, 9)


def test_a_remote_description_cannot_name_local_files(refused, tables, toy, tmp_path, upload):
    secret = tables.write(tmp_path / "private")
    refused(upload(write_files(toy, dataset_yaml=f"folder: {secret}")), "may give a folder")
    refused(upload(write_files(toy, dataset_yaml=f"edges: {secret}/edges.csv")), "is missing")


@pytest.mark.parametrize("ending", ["", "/dataset.yaml"])
def test_tables_on_a_web_server(hopmill, small_graph, tables, toy, tmp_path, ending):
    tables.write(toy, "parquet")
    if ending:
        write_files(toy, dataset_yaml="{nodes: nodes.parquet, edges: edges.parquet}")
    with serving(tmp_path) as server:
        hopmill.run(f"{server.url}/toy{ending}")
    assert_tables_match(hopmill.bundle(), small_graph)


def test_addresses_that_cannot_be_used(hopmill, refused, s3, monkeypatch):
    refused("s3://graphs/nowhere", "s3://graphs/nowhere holds no dataset")
    assert "cannot be read" in hopmill.run("http://127.0.0.1:9/toy", status=1)
    for url in ("http://me:secret@127.0.0.1:9/toy", "http://127.0.0.1:9/toy?token=secret"):
        assert "secret" not in hopmill.run(url, status=2)
    refused("nothing://graphs/toy", "cannot be opened")
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    monkeypatch.setitem(sys.modules, "s3fs", None)
    refused("s3://graphs/toy", "hopmill[s3]")
