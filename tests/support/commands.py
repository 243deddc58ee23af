"""Runs the two commands: in this process, for speed, or as real processes."""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from pipeline.cli import main as pipeline
from pipeline.stages.neighbor2seq import chains
from pipeline.stages.neighbor2seq.sizing import Sizing
from trainer.cli import main as trainer

BOTH_BUNDLES = ("--stage", "neighbor2seq", "--stage", "ppr")
# Cuts a graph of a hundred nodes into several blocks and lanes, as a large one is.
SMALL_CHUNKS = {"store.chunk_bytes": 2048}
# Most tests are of something else than the defaults for own tables, which would slow them.
PLAIN_HOPS = {
    "ingest.edge_counts": "false",
    "neighbor2seq.operator": "walk",
    "neighbor2seq.label_hops": 0,
}
PROGRAMS = {"pipeline": pipeline, "trainer": trainer}


def assignments(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


class Hopmill:
    def __init__(self, root, stage="neighbor2seq", is_plain=True):
        self.root, self.stage, self.is_plain = root, stage, is_plain

    def invoke(self, program, *arguments, status=0):
        result = CliRunner().invoke(
            PROGRAMS[program],
            [*map(str, arguments)],
            env={"HOPMILL_ROOT": str(self.root)},
            catch_exceptions=False,
        )
        assert status in (None, result.exit_code), result.output
        return result

    def pipeline(self, command, dataset, *options, settings=None, status=0):
        """The JSON report or, when the command is meant to fail, its message."""
        options = options if "--stage" in options else (*options, "--stage", self.stage)
        plain = PLAIN_HOPS if self.is_plain and "--like" not in options else {}
        settings = assignments(SMALL_CHUNKS | plain | (settings or {}))
        arguments = [command, "--dataset", dataset, "--json", *settings, *options]
        return self._outcome(self.invoke("pipeline", *arguments, status=status))

    def run(self, dataset, *options, **keywords):
        return self.pipeline("run", dataset, *options, **keywords)

    def problems(self, name="toy", *options):
        """What `verify` finds, as the kind of problem by each path from the dataset's folder."""
        arguments = ["verify", "--dataset", name, "--json", *options]
        result = self.invoke("pipeline", *arguments, status=None)
        found = json.loads(result.stdout)["problems"]
        assert result.exit_code == bool(found)
        return {
            os.path.relpath(each["path"], self.root / Path(name).name): each["kind"]
            for each in found
        }

    def clean(self, *options):
        return self._outcome(
            self.invoke("pipeline", "clean", "--dataset", "toy", "--json", *options)
        )

    def states(self, dataset, *options, **keywords):
        report = self.pipeline("status", dataset, *options, **keywords)
        return {name: stage["state"] for name, stage in report["stages"].items()}

    def trainer(self, *arguments, settings=None, status=0):
        options = [*assignments(settings or {}), "--json"]
        return self._outcome(self.invoke("trainer", *arguments, *options, status=status))

    def least_budget(self, dataset, **keywords):
        """The budget that the refusal of a smaller one names."""
        message = self.pipeline("plan", dataset, "--memory", "1MB", status=2, **keywords)
        return re.search(r"works is --memory (\S+)\.", message)[1]

    def start(self, program, *arguments, **keywords):
        command = [sys.executable, "-m", program, *map(str, arguments), "--root", str(self.root)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **keywords
        )

    def predict(self, output, *arguments, status=0):
        """The command's messages."""
        return self.invoke(
            "trainer", "predict", "--output", output, *arguments, status=status
        ).stderr

    def bundle(self, name="toy", variant=None):
        kind = "subgraphs" if self.stage == "ppr" else "hops"
        return self.root / name / "bundles" / (f"{kind}-{variant}" if variant else kind)

    def store(self, name="toy"):
        return self.root / name / "store"

    @staticmethod
    def _outcome(result):
        if result.exit_code:
            assert result.stdout == ""
            return result.stderr
        return json.loads(result.stdout)


def ran(report):
    """The stages that ran any unit."""
    return [name for name, stage in report["stages"].items() if stage["units_run"]]


def digests(folder):
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def lasting_files(root):
    """Without what depends on the slabs' width: the receipts, and the folders of freed arrays."""
    names = digests(root).keys()
    return {name for name in names if "/receipts/" not in name and "zarr.json" not in name}


def bundle_digests(hopmill, name="toy"):
    every = digests(hopmill.root / name / "bundles")
    return {path: digest for path, digest in every.items() if not path.startswith(".")}


@contextmanager
def slabs_of(lanes, buffers=1):
    """What a tight budget does to a large graph. A toy's whole slab is smaller than any margin."""

    def chosen(propagation, *_):
        return Sizing(min(lanes, len(propagation.lanes)), buffers)

    with mock.patch.object(chains, "choose_sizing", chosen):
        yield
