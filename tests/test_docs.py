"""The manual's links lead somewhere, and its commands are ones that the two programs accept."""

import contextlib
import re
import shlex
from itertools import pairwise, takewhile
from pathlib import Path
from unittest import mock

import click
import pytest
from markdown_it import MarkdownIt

from tests.support.commands import PROGRAMS

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]
SHELL_OPERATORS = {"&", "&&", "|", "||", ";", "<", ">", ">>", "2>"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings. A repeated one gets -1, -2 and so on."""
    found, parsed = [], tokens(page)
    for opening, heading in pairwise(parsed):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    repeats = {f"{name}-{number}" for name in found for number in range(1, found.count(name))}
    return {*found, *repeats}


def broken_links(page):
    children = [child for token in tokens(page) for child in token.children or ()]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in children]
    broken = []
    for target in filter(None, targets):
        if "://" in target:
            continue
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(target)
    return broken


def commands(page):
    """The words of each line of a shell block that starts one of the two programs."""
    for token in tokens(page):
        if token.type == "fence" and token.info == "sh":
            for line in token.content.replace("\\\n", " ").splitlines():
                if line.strip().partition(" ")[0] in PROGRAMS:
                    words = shlex.split(line, comments=True)
                    yield list(takewhile(lambda word: word not in SHELL_OPERATORS, words))


def parse(program, name, *arguments):
    """Raises what the program would for these options, and runs nothing."""
    group = PROGRAMS[program]
    with contextlib.suppress(click.exceptions.Exit):  # As --help and --version end.
        parent = group.make_context(program, [name, *arguments])
        _, command, rest = group.resolve_command(parent, [name, *arguments])
        command.make_context(name, rest, parent)


def refused_commands(page):
    refused = []
    # The files that an example names do not exist here.
    with mock.patch.object(click.Path, "convert", lambda _, path, *__: path):
        for words in commands(page):
            try:
                parse(*words)
            except click.UsageError as error:
                refused.append(f"{shlex.join(words)}: {error.format_message()}")
    return refused


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_command_parses(page):
    assert refused_commands(page) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `--like` option\n\n```sh\n# A comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n\n[good](#top), [good\ntoo](other.md#the---like-option), [bad](#bottom)\n\n"
        "| Cell |\n|---|\n| [bad](other.md#a-comment) ![bad](gone.png) |\n"
    )
    assert broken_links(page) == ["#bottom", "other.md#a-comment", "gone.png"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("pipeline run --dataset d \\\n    --stages csr &", "No such option"),
        ("pipeline plan --dataset d --memory lots", "not a size"),
        ("trainer predict  # --output scores.csv", "Missing option"),
        ("trainer train", "No such command"),
    ],
)
def test_a_wrong_command_is_found(tmp_path, line, problem):
    (page := tmp_path / "page.md").write_text(f"```sh\ntrainer fit --bundle b > log\n{line}\n```\n")
    (refusal,) = refused_commands(page)
    assert problem in refusal
