"""What a user looks at: the live display, `trainer runs` and `trainer report`."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from selenium import webdriver
from sklearn import metrics

from tests.support.graphs import random_graph
from tests.support.tables import CLASSES, Tables, ids_of
from tests.test_resume import failing_after
from tests.test_trainer import QUICK, predictions
from trainer.results.charts import round_ticks
from trainer.results.report import confusion_matrix
from trainer.training.loop import Loop

ODD_NAMES = ["<script>document.title='ran'</script>", '"><img src=x> & {{ 7*7 }}', "$x^2$ 猫"]
CHROMIUM_FLAGS = (
    *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
    *("disable-background-networking", "disable-component-update"),
    "host-resolver-rules=MAP * ~NOTFOUND",
)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*CHROMIUM_FLAGS, *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def open_report(hopmill, browser, run):
    hopmill.invoke("trainer", "report", run)
    browser.get(Path(run, "report.html").as_uri())
    assert browser.get_log("browser") == []
    assert not browser.find_elements("css selector", "script, img, link, [src], [href]")


def cells(browser, table):
    return browser.execute_script(
        "return [...document.querySelectorAll(`#${arguments[0]} tbody tr`)]"
        ".map(row => [...row.cells].map(cell => cell.textContent.trim()))",
        table,
    )


def test_the_report_shows_the_predictions_and_class_names_stay_text(hopmill, browser, tmp_path):
    graph = random_graph(0, targets=120)
    names = np.array(ODD_NAMES)[graph.labels[:, 0].astype(int)]
    tables = Tables.of(graph)
    tables.nodes["label"] = tables.nodes["label"].map(dict(zip(CLASSES, ODD_NAMES, strict=True)))
    hopmill.run(tables.write(tmp_path / "<i>toy"), settings={"neighbor2seq.label_hops": 1})
    result = hopmill.trainer("fit", "--model", "attn", settings=QUICK)
    test = graph.splits["test"]
    predicted = predictions(hopmill, tmp_path / "out.parquet")["prediction"][ids_of(graph)[test]]
    by_degree = hopmill.trainer("evaluate", "--by-degree")["by_degree"]
    shutil.rmtree(hopmill.root / "<i>toy" / "bundles")
    open_report(hopmill, browser, result["run"])

    assert browser.title == browser.find_element("tag name", "h1").text == "attn on <i>toy"
    assert str(tmp_path) not in browser.page_source
    assert browser.find_element("id", "test").text == f"{100 * result['test']:.1f}"
    order = sorted(ODD_NAMES)
    matrix = metrics.confusion_matrix(names[test], predicted, labels=order)
    assert cells(browser, "confusion") == [
        [name, *(str(count or "") for count in row)]
        for name, row in zip(order, matrix, strict=True)
    ]
    scores = metrics.precision_recall_fscore_support(names[test], predicted, labels=order)
    assert cells(browser, "classes") == [
        [name, f"{nodes:.0f}", *(f"{100 * score:.1f}" for score in own), ""]
        for name, *own, nodes in zip(order, *scores, strict=True)
    ]
    assert [row[2] for row in cells(browser, "degrees")] == [
        f"{100 * g['test']:.1f}" for g in by_degree
    ]
    hops = cells(browser, "hops")
    assert [row[0] for row in hops] == ["hop 0", "hop 1", "hop 2", "hop 3", "label hop 1"]
    assert sum(float(row[3]) for row in hops[:4]) == pytest.approx(100, abs=0.3)
    curves = browser.find_elements("css selector", "#curves polyline")
    assert [len(curve.get_attribute("points").split()) for curve in curves] == [4, 4, 4]


@pytest.mark.parametrize(("model", "columns"), [("seignn", 1), ("sgc", 3)])
def test_other_tasks_and_models_have_a_report(hopmill, graph, browser, tmp_path, model, columns):
    graph.labels = (graph.features[:, :columns] > 0).astype(float)
    graph.labels[graph.splits["test"]] = np.nan
    hopmill.invoke("pipeline", "run", "--dataset", graph.write_csv(tmp_path / "toy"))
    result = hopmill.trainer("fit", "--model", model, "--seeds", 2, settings={"epochs": 1})
    open_report(hopmill, browser, result["run"])
    assert "On the validation nodes" in browser.find_element("tag name", "body").text
    counts = [[float(cell or 0) for cell in row[1:]] for row in cells(browser, "confusion")]
    assert np.sum(counts) == pytest.approx(10 * columns)


def test_the_hop_that_holds_the_evidence_has_the_most_influence(hopmill, tmp_path):
    graph = random_graph(0, nodes=2000, edges=1, features=2, targets=2000)
    graph.edges = np.arange(2000).reshape(-1, 2)
    graph.labels = (graph.features[np.arange(2000) ^ 1, :1] > 0).astype(float)  # The partner's.
    chosen = {"neighbor2seq.hops": 2, "neighbor2seq.self_loops": False, "store.chunk_bytes": "1MB"}
    hopmill.run(graph.write_binary(tmp_path / "toy"), settings=chosen)
    run = hopmill.trainer("fit", "--model", "sign", settings={"epochs": 20, "hidden": 16})["run"]
    hops = json.loads(Path(run, "details.json").read_text())["hops"]
    assert hops[1]["influence"] > 0.8


def test_a_matrix_of_many_classes_keeps_every_node():
    by_class = [{"nodes": 1 + index} for index in range(100)]
    confusion = [[index, (index + 1) % 100, 1 + index] for index in range(100)]
    matrix = confusion_matrix({"classes": range(100), "by_class": by_class, "confusion": confusion})
    assert matrix.names == [*map(str, range(60, 100)), None]
    assert sum(nodes for row in matrix.rows for nodes, _ in row) == 5050


@given(st.floats(0, 1e6), st.floats(0, 1e6))
def test_ticks_span_any_range(low, width):
    ticks = round_ticks(low, low + width)
    assert 2 <= len(ticks) <= 8
    assert ticks[0] <= low * (1 + 1e-9) + 1e-12
    assert ticks[-1] >= (low + width) * (1 - 1e-9) - 1e-12


def test_a_report_replaces_only_a_report(ready, tmp_path):
    ready.trainer("fit", settings=QUICK)
    for _ in range(2):
        ready.invoke("trainer", "report", "--output", tmp_path / "run.html")
    (own := tmp_path / "own.html").write_text("<p>Mine</p>")
    refused = ready.invoke("trainer", "report", "--output", own, status=2)
    assert ("something other" in refused.stderr, own.read_text()) == (True, "<p>Mine</p>")


def test_runs_are_compared_by_validation_wherever_they_are(ready, raw, tmp_path, monkeypatch):
    assert "No run" in ready.invoke("trainer", "runs").stdout
    results = [
        ready.trainer("fit", "--model", "sgc", "--seeds", 2, settings={"epochs": 4}),
        ready.trainer("fit", "--out", tmp_path / "elsewhere", settings=QUICK),
        ready.trainer("fit", "--model", "mlp", settings=QUICK),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", failing_after(0, None, OSError()))
        ready.trainer("fit", "--model", "attn", status=1)
    ready.run(raw, "--name", "another")
    ready.trainer("fit", settings=QUICK)
    (damaged := ready.root / "toy" / "runs" / "damaged").mkdir()
    (damaged / "settings.json").write_text("{")

    *finished, unfinished = ready.trainer("runs", "--dataset", "toy")["runs"]
    assert {row["model"]: row["test"] for row in finished} == {
        r["model"]: r["test"] for r in results
    }
    assert [row["valid"] for row in finished] == sorted((r["valid"] for r in results), reverse=True)
    assert (unfinished["model"], unfinished["finished"]) == ("attn", False)
    listed = ready.invoke("trainer", "runs")
    assert "damaged" in listed.stderr
    assert re.search(r"elsewhere +conv +hops .* epochs=4 hidden=16\n", listed.stdout)
    assert f"{results[0]['test']:.4f} ± {results[0]['test_deviation']:.4f}" in listed.stdout
    assert len(ready.trainer("runs", "elsewhere")["runs"]) == 1

    shutil.rmtree(tmp_path / "elsewhere" / "seed-0")  # Its scores must not pass to the next run.
    ready.run(raw, settings={"neighbor2seq.label_hops": 1})
    monkeypatch.setattr(Loop, "_validate", failing_after(0, None, OSError()))
    ready.trainer("fit", "--model", "sign", "--out", tmp_path / "elsewhere", status=1)
    (row,) = ready.trainer("runs", "elsewhere")["runs"]
    assert (row["model"], row["test"], row["settings"]) == ("sign", None, {"label_hops": 1})


def test_a_terminal_gets_a_live_display_and_standard_output_only_the_json(ready):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "trainer",
        "fit",
        "--root",
        ready.root,
        "--json",
        "--seeds",
        "2",
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while piece := os.read(ours, 1 << 16):
                shown += piece
        assert len(json.loads(process.stdout.read())["seeds"]) == 2
    os.close(ours)
    assert re.search(r"[▁-█]{8,} +valid accuracy \d\.\d{4}", shown.decode())
    assert re.search(r"seed 1 \(2 of 2\).*best \d\.\d{4} in epoch \d+", shown.decode(), re.DOTALL)
    assert re.search(r"\d:\d\d so far.*Took \d", shown.decode(), re.DOTALL)
