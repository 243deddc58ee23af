"""A store, two bundles and two runs of format version 1. Every later Hopmill must open them.

Once released, the archive is never made again. It holds a root with the dataset `tiny`, whose raw
tables are in it, and the predictions that its runs gave when they were trained.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support.commands import BOTH_BUNDLES, digests, ran
from trainer.runs.folder import Run

ARCHIVE = Path(__file__).parent / "fixtures" / "version-1.zip"
AS_MADE = {
    "store.chunk_bytes": "16MiB",
    "partition.parts": 2,
    "ppr.top_k": 4,
    "neighbor2seq.label_hops": 1,
    "neighbor2seq.label_folds": 2,
}


@pytest.fixture
def old(hopmill):
    shutil.unpack_archive(ARCHIVE, hopmill.root)
    return hopmill


def test_the_store_is_whole_and_can_be_built_on(old):
    expected = digests(old.bundle("tiny"))
    assert old.problems("tiny") == {}
    assert ran(old.run("tiny", *BOTH_BUNDLES, settings=AS_MADE)) == []
    shutil.rmtree(old.bundle("tiny"))
    shutil.rmtree(old.root / "tiny" / "raw")
    old.run("tiny", settings=AS_MADE | {"neighbor2seq.hops": 4})
    assert digests(old.bundle("tiny"))["hop_3.npy"] == expected["hop_3.npy"]


@pytest.mark.parametrize("model", ["conv", "seignn"])
def test_a_checkpoint_predicts_as_it_did_and_its_bundle_trains(old, tmp_path, model):
    old.predict(tmp_path / "now.csv", model)
    then, now = pd.read_csv(old.root / f"{model}.csv"), pd.read_csv(tmp_path / "now.csv")
    pd.testing.assert_frame_equal(now.iloc[:, :3], then, atol=1e-5)
    assert old.trainer("evaluate", model)["test_nodes"] == 4
    assert old.trainer("fit", "--dataset", "tiny", "--model", model, settings={"epochs": 1})[
        "seeds"
    ]


def test_a_run_from_before_trust_was_learned_can_be_taken_up_again(old):
    (run,) = (path for path in old.root.rglob("seignn") if path.is_dir())
    recorded = Run(run).record().settings
    chosen = {key: value for key, value in recorded.items() if value is not None}
    command = ["fit", "--dataset", "tiny", "--model", "seignn", "--out", run]
    assert "coarse_trust was 1.0" in old.trainer(*command, settings=chosen, status=2)
    before = old.trainer("evaluate", run)["seeds"]
    assert old.trainer(*command, settings=chosen | {"coarse_trust": 1})["seeds"] == before
