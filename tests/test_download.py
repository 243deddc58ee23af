"""`pipeline download` and `pipeline datasets`, against a server on loopback."""

import json
import zipfile

import pytest

from hopmill import files
from tests.support.graphs import flip_byte, random_graph
from tests.support.layouts import write_graphsaint
from tests.support.oracle import assert_bundle_matches
from tests.support.servers import serving
from tests.test_sources import zip_up

NAME = "ogbn-arxiv"


@pytest.fixture
def server(tmp_path, raw, monkeypatch):
    monkeypatch.setattr("pipeline.download.PAUSES_S", (0, 0))
    with serving(tmp_path / "mirror") as server:
        server.archive = zip_up(raw, tmp_path / "mirror" / NAME / "arxiv.zip")
        monkeypatch.setenv("HOPMILL_MIRROR", server.url)
        yield server


@pytest.fixture
def download(hopmill):
    return lambda status=0: hopmill.invoke("pipeline", "download", NAME, status=status).stderr


def listed(hopmill):
    return json.loads(hopmill.invoke("pipeline", "datasets", "--json").stdout)["datasets"]


def test_run_downloads_a_known_dataset_once(hopmill, graph, server, download):
    hopmill.pipeline("plan", NAME)
    hopmill.run(NAME, "--memory", "1MB", status=2)
    assert (server.requests, listed(hopmill)[NAME]["state"]) == ([], "not downloaded")
    hopmill.run(NAME)
    assert_bundle_matches(hopmill.bundle(NAME), graph)
    assert not list(hopmill.root.rglob("*.zip*"))
    assert listed(hopmill)[NAME]["state"] == "bundles: hops"
    server.requests.clear()
    assert "already" in download()
    assert server.requests == []


@pytest.mark.parametrize("name", ["flickr", "reddit-graphsaint"])
def test_a_papers_dataset_comes_with_its_settings(hopmill, graph, server, tmp_path, name):
    folder = write_graphsaint(graph, tmp_path / "mirror" / name)
    with zipfile.ZipFile(folder / "flickr.zip", "w") as archive:
        for path in folder.glob("*.[nj]*"):
            archive.write(path, path.name)
    settings = hopmill.run(name)["settings"]
    assert (settings["inductive"], settings["neighbor2seq.hops"]) == (
        True,
        10 if name == "flickr" else 3,
    )


def test_a_broken_connection_goes_on_by_range(hopmill, graph, server, download):
    server.faults = [503, None, "cut", 503, "cut"]
    download()
    half = server.archive.stat().st_size // 2
    assert server.requests[3:5] == [f"bytes={half}-"] * 2
    hopmill.run(NAME)
    assert_bundle_matches(hopmill.bundle(NAME), graph)


@pytest.mark.parametrize("then", ["the same", "no ranges", "another file"])
def test_a_later_command_goes_on_from_the_bytes_that_still_hold(
    hopmill, graph, server, download, tmp_path, then
):
    server.faults = [None, "cut", 503, 503, 503]
    assert "Repeat the command" in download(status=1)
    assert not (hopmill.root / NAME / "raw").exists()
    if then == "another file":
        zip_up((graph := random_graph(1)).write_csv(tmp_path / "new"), server.archive)
    server.faults = [None, then]
    hopmill.run(NAME)
    assert (server.requests[-1] is None) == (then == "another file")
    assert_bundle_matches(hopmill.bundle(NAME), graph)


@pytest.mark.parametrize(("fault", "message"), [(404, "404"), ("page", "a web page")])
def test_a_permanent_failure_is_not_retried(server, download, fault, message):
    server.faults = [fault]
    assert message in download(status=1)
    assert len(server.requests) == 1


def test_free_disk_is_checked_first(server, download, monkeypatch):
    monkeypatch.setattr(files, "free_bytes", lambda _: server.archive.stat().st_size - 1)
    assert "Downloading ogbn-arxiv needs" in download(status=2)
    assert len(server.requests) == 1


def test_a_zip_with_no_room_to_be_unpacked_is_read_as_it_is(hopmill, graph, server, monkeypatch):
    monkeypatch.setattr("pipeline.download.free_bytes", lambda _: 1000)
    hopmill.run(NAME)
    assert [path.name for path in (hopmill.root / NAME / "raw").iterdir()] == ["arxiv.zip"]
    assert_bundle_matches(hopmill.bundle(NAME), graph)


@pytest.mark.parametrize(
    ("free_gb", "peak_gb", "is_unpacked"), [(300, 153, True), (125, 121, True), (110, 96, False)]
)
def test_the_plan_of_papers100m_follows_the_disk(
    hopmill, monkeypatch, free_gb, peak_gb, is_unpacked
):
    for module in ("download", "jobs.plan"):
        monkeypatch.setattr(f"pipeline.{module}.free_bytes", lambda _: free_gb * 10**9)
    options, chosen = ["--memory", "16GB", "--workers", 64], {"store.chunk_bytes": "16MiB"}
    planned = hopmill.pipeline("plan", "ogbn-papers100M", *options, settings=chosen)
    before, stages = planned["seconds_before_stages"], planned["stages"]
    assert planned["peak_disk_bytes"] / 1e9 == pytest.approx(peak_gb, rel=0.15)
    assert planned["peak_disk_bytes"] < free_gb * 10**9
    assert (before["downloading"], before["unpacking"] > 0) == (603, is_unpacked)
    assert stages["ingest"]["seconds"] > 56.9e9 / 380e6  # However many cores there are.


def test_the_download_and_the_stages_must_fit_together(hopmill, server, monkeypatch):
    stages_bytes = hopmill.pipeline("plan", NAME)["peak_disk_bytes"]
    monkeypatch.setattr(files, "free_bytes", lambda _: stages_bytes + 1)
    assert "Downloading ogbn-arxiv and running its stages needs" in hopmill.run(NAME, status=2)
    assert len(server.requests) == 1


def test_papers100m_is_refused_before_the_server_is_asked(hopmill, server, monkeypatch):
    monkeypatch.setattr(files, "free_bytes", lambda _: 70 * 10**9)
    assert "This run needs" in hopmill.run("ogbn-papers100M", status=2)
    assert server.requests == []


def test_a_download_that_fails_its_checksum_is_kept(hopmill, server, download):
    with zipfile.ZipFile(server.archive) as archive:
        member = max(archive.infolist(), key=lambda info: info.compress_size)
    flip_byte(server.archive, member.header_offset + member.compress_size // 2)
    message = download(status=1)
    kept = hopmill.root / NAME / ".download" / "arxiv.zip"
    assert f"delete {kept}" in message
    assert kept.read_bytes() == server.archive.read_bytes()


@pytest.mark.parametrize("entry", ["../../made", "a/../../../made", "..\\..\\made", "{root}/made"])
def test_a_zip_entry_cannot_leave_its_folder(hopmill, server, download, tmp_path, entry):
    with zipfile.ZipFile(server.archive, "a") as archive:
        archive.writestr(entry.format(root=tmp_path), "harm")
    assert "would leave its folder" in download(status=1)
    assert not list(tmp_path.rglob("*made"))
    assert not (hopmill.root / NAME / "raw").exists()


def test_a_link_in_a_zip_is_unpacked_as_a_plain_file(hopmill, server, download):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(server.archive, "a") as archive:
        archive.writestr(link, "../..")
    download()
    assert (hopmill.root / NAME / "raw" / "link").read_text() == "../.."


def test_only_the_missing_files_are_restored(hopmill, server, download):
    download()
    raw = hopmill.root / NAME / "raw" / "toy" / "raw"
    (raw / "edge.csv.gz").unlink()
    (raw / "node-label.csv.gz").write_text("edited")
    download()
    assert (raw / "edge.csv.gz").exists()
    assert (raw / "node-label.csv.gz").read_text() == "edited"
