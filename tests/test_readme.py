"""The examples of a user's own tables in the README and docs/node-types.md, as they are written."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

CHECKOUT = Path(__file__).parents[1]
ACCOUNTS = 600
IDS = np.array([f"a{number}" for number in range(ACCOUNTS)])
IS_KNOWN = np.arange(ACCOUNTS) < 500


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks_with(word, page):
    blocks = re.findall(r"```\w*\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    return [block for block in blocks if word in block]


def write_tables(shown, *tables):
    """With the paths and the headers that the page shows side by side."""
    paths, headers = (line.split() for line in shown.splitlines()[:2])
    Path(paths[0]).parent.mkdir(parents=True)
    for path, header, values in zip(paths, headers, tables, strict=True):
        pd.DataFrame(dict(zip(header.split(","), values, strict=True))).to_csv(path, index=False)


def payments(rng, pays_much):
    payers = np.arange(ACCOUNTS).repeat(2)
    amounts = rng.lognormal(2 + 4 * pays_much[payers], 0.5).round(2)
    return [IDS[payers], rng.choice(IDS, len(payers)), amounts]


def ages_and_countries(rng):
    return [rng.integers(18, 90, ACCOUNTS), rng.choice(["FR", "DE", ""], ACCOUNTS)]


def run_lines(hopmill, commands):
    for line in commands.splitlines():
        hopmill.invoke(*shlex.split(line, comments=True))


def test_two_plain_tables_lead_to_explained_scores(hopmill):
    tables, commands = blocks_with("fraud", "README.md")
    shutil.copytree(CHECKOUT / "examples" / "fraud", "examples/fraud")
    for path, *rows, _ in zip(*map(str.split, tables.splitlines()), strict=True):
        assert Path(path).read_text().splitlines()[: len(rows)] == rows

    run_lines(hopmill, commands)
    scores = pd.read_csv("scores.csv").query("split == 'test'")
    assert roc_auc_score(scores.label == "fraud", scores.probability_fraud) > 0.85
    assert scores.reasons.notna().all()
    assert Path("report.html").exists()


def test_node_types_find_fraud_by_its_device_and_its_amounts(hopmill):
    tables, description, commands = blocks_with("exports/fraud", "docs/node-types.md")
    # Half of the frauds show only in who shares their device, and half only in what they pay.
    rng = np.random.default_rng(0)
    devices, pays_much = rng.integers(100, size=ACCOUNTS), rng.random(ACCOUNTS) < 0.15
    is_fraud = (devices < 15) | pays_much
    bios = np.where((devices < 15) & (rng.random(ACCOUNTS) < 0.7), "Buy cheap watches", "Teacher")
    labels = np.where(IS_KNOWN, np.where(is_fraud, "yes", "no"), "")
    accounts = [IDS, labels, *ages_and_countries(rng), bios, [f"d{d}" for d in devices]]
    write_tables(tables, accounts, payments(rng, pays_much))
    Path("exports/fraud/dataset.yaml").write_text(description)

    run_lines(hopmill, commands)
    scores = pd.read_parquet("scores.parquet").set_index("id")
    assert sorted(scores.index) == sorted(IDS)
    assert roc_auc_score(is_fraud[~IS_KNOWN], scores.probability_yes[IDS[~IS_KNOWN]]) > 0.9
