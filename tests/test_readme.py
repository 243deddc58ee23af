"""The README's example for a user's own tables, as it is written there."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

README = (Path(__file__).parents[1] / "README.md").read_text()
ACCOUNTS = 600


def test_the_example_finds_fraud_by_its_device_and_its_amounts(hopmill, tmp_path, monkeypatch):
    blocks = re.findall(r"```\w*\n(.*?)```", README, re.DOTALL)
    tables, description, commands = (block for block in blocks if "exports/fraud" in block)
    paths, headers = (line.split() for line in tables.splitlines()[:2])

    # Half of the frauds show only in who shares their device, and half only in what they pay.
    rng, ids = np.random.default_rng(0), np.array([f"a{number}" for number in range(ACCOUNTS)])
    devices, pays_much = rng.integers(100, size=ACCOUNTS), rng.random(ACCOUNTS) < 0.15
    is_fraud, is_known = (devices < 15) | pays_much, np.arange(ACCOUNTS) < 500
    bios = np.where((devices < 15) & (rng.random(ACCOUNTS) < 0.7), "Buy cheap watches", "Teacher")
    labels = np.where(is_known, np.where(is_fraud, "yes", "no"), "")
    payers, countries = np.arange(ACCOUNTS).repeat(2), rng.choice(["FR", "DE", ""], ACCOUNTS)
    amounts = rng.lognormal(2 + 4 * pays_much[payers], 0.5).round(2)
    columns = [
        [ids, labels, rng.integers(18, 90, ACCOUNTS), countries, bios, [f"d{d}" for d in devices]],
        [ids[payers], rng.choice(ids, len(payers)), amounts],
    ]
    monkeypatch.chdir(tmp_path)
    (folder := Path(paths[0]).parent).mkdir(parents=True)
    (folder / "dataset.yaml").write_text(description)
    for path, header, values in zip(paths, headers, columns, strict=True):
        pd.DataFrame(dict(zip(header.split(","), values, strict=True))).to_csv(path, index=False)

    for line in commands.splitlines():
        hopmill.invoke(*shlex.split(line, comments=True))
    scores = pd.read_parquet("scores.parquet").set_index("id")
    assert sorted(scores.index) == sorted(ids)
    assert roc_auc_score(is_fraud[~is_known], scores.probability_yes[ids[~is_known]]) > 0.9
