"""The two programs as they are installed, and the wall between them."""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
TINY = "synthetic:demo,nodes=300"


def imports_of(package):
    for path in (CHECKOUT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("package", "banned"),
    [
        ("pipeline", {"torch", "trainer"}),
        ("pipeline/engine", {"numba"}),
        ("pipeline/kernels", {"dask", "zarr", "pathlib"}),
        ("trainer", {"pipeline", "dask", "zarr", "numba", "pymetis"}),
        ("hopmill", {"pipeline", "trainer", "torch", "dask", "zarr", "numba", "pymetis"}),
    ],
)
def test_a_package_imports_only_what_it_may(package, banned):
    names = set(imports_of(package))
    assert names
    assert not {name.split(".")[0] for name in names} & banned


def python(script, *arguments, **keywords):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)


def without(modules, program, *arguments):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
        f"from {program}.cli import main; main()"
    )
    return python(script, *arguments)


def test_each_program_runs_without_the_others_libraries(tmp_path):
    root = ["--root", tmp_path]
    assert without(["torch"], "pipeline", "run", "--dataset", TINY, *root).returncode == 0
    refused = without(["torch"], "trainer", "fit", *root)
    assert (refused.returncode, "hopmill[trainer]" in refused.stderr) == (1, True)
    fit = without(["pipeline", "dask", "zarr", "numba"], "trainer", "fit", "--set=epochs=1", *root)
    assert "test accuracy" in fit.stdout


@pytest.mark.parametrize("program", ["pipeline", "trainer"])
def test_help_imports_nothing_heavy(program):
    assert "Usage" in without(["numpy", "pydantic", "torch", "rich"], program, "--help").stdout


def test_one_process_runs_the_pipeline_fits_forks_and_runs_it_again(tmp_path):
    script = f"""
import os
from pipeline.cli import main as pipeline
from trainer.cli import main as trainer
pipeline(["run", "--dataset", "{TINY}"], standalone_mode=False)
trainer(["fit", "--set", "epochs=1"], standalone_mode=False)
if (child := os.fork()) == 0:
    pipeline(["run", "--dataset", "{TINY},seed=1"], standalone_mode=False)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
pipeline(["run", "--dataset", "{TINY},seed=2"], standalone_mode=False)

import numba, pytest
with pytest.raises(ValueError, match="not initialized"):  # So which layer is chosen cannot matter.
    numba.threading_layer()
"""
    result = python(script, env=os.environ | {"HOPMILL_ROOT": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("*/bundles/hops"))) == 3


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed to a repository of its own."""
    copy = tmp_path / "repository"
    for name in ("hopmill", "pipeline", "trainer"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "stages.yaml", "README.md"):
        shutil.copy(CHECKOUT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_elsewhere_both_commands_run_the_main_job(repository, graph, tmp_path, origin):
    environment, work = tmp_path / "environment", tmp_path / "work"
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    # Borrows this environment's libraries, so that nothing is downloaded.
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    # A file where a folder should be stops even root from caching anything there.
    (blocked := tmp_path / "blocked").touch()
    variables = {"PATH": os.environ["PATH"], "HOME": str(blocked)}

    def run(program, *arguments):
        command = [environment / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=work, env=variables, text=True)

    graph.write_binary(work / "data" / "ogbn-papers100M" / "raw" / "papers100M-bin")
    requirement = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run("python", "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository)
        requirement = next(tmp_path.glob("dist/*.whl"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    run("python", "-m", "pip", "install", "--ignore-installed", *offline, requirement)
    shutil.rmtree(repository)
    (packages / "pipeline" / "kernels" / "__pycache__").touch()

    assert run("python", "-c", "import pipeline; print(pipeline.__file__)").startswith(
        str(packages)
    )
    run("pipeline", "run", "--stage", "neighbor2seq", "--dataset", "ogbn-papers100M")
    assert 0 <= json.loads(run("trainer", "fit", "--set", "epochs=2", "--json"))["test"] <= 1
    run("trainer", "report", "--output", "report.html")
    assert "neighbor2seq-papers100M" in (work / "report.html").read_text()
