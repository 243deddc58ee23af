"""Any YAML file is read in bounded time and memory, or refused with its name."""

import pytest

from hopmill.errors import InputError
from hopmill.settings import parse_yaml


def doubling(first, form):
    lines = (f"k{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}" for n in range(25))
    return "\n".join([f"k0: &a0 {first}", *lines])


BAD = {
    "nested lists": ("a: " + "[" * 5000 + "]" * 5000, "nest"),
    "nested keys": ("".join(f"{' ' * n}a:\n" for n in range(1000)), "nested more than"),
    "nested by aliases": (doubling("x", "[[@]]"), "nested more than"),
    "a list in itself": ("a: &x [*x]", "line 1, the alias"),
    "a mapping in itself": ("a: &x\n  b: {c: *x}", "line 2, the alias"),
    "doubling lists": (doubling("[x]", "[@, @]"), "aliases stand for"),
    "repeated merges": (doubling("{x: 1}", "{<<: [@, @, @, @]}"), "aliases stand for"),
    "long text, often": (f"a: &x {'y' * 10_000}\nb: [{'*x, ' * 1000}]", "aliases stand for"),
    "an unknown alias": ("a: *x", "alias"),
    "a list": ("- a", "`key: value`"),
}


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_a_document_without_bounds_is_refused(case, as_text):
    text, cause = BAD[case]
    with pytest.raises(InputError, match=f"(?s)^my.yaml .*{cause}"):
        parse_yaml(text.encode(), "my.yaml", as_text)


@pytest.mark.parametrize("content", [b"a: 2026-13-45", b"a: !!bool maybe", b"a: \xff", b"[a]: 1"])
def test_a_bad_value_is_refused(content):
    with pytest.raises(InputError, match="cannot be read as YAML"):
        parse_yaml(content, "my.yaml")


def test_anchors_merges_and_text():
    content = b"a: &x {b: 007, c: yes}\nd: *x\n"
    assert parse_yaml(content, "", as_text=True)["d"] == {"b": "007", "c": "yes"}
    assert parse_yaml(content + b"e: {<<: *x, b: 1}", "")["e"] == {"b": 1, "c": True}
    assert parse_yaml(b"# Nothing.", "") == {}


def test_both_commands_refuse_such_a_config(hopmill, tmp_path):
    (path := tmp_path / "my.yaml").write_text("a: &x {b: *x}")
    assert "my.yaml" in hopmill.pipeline("plan", "synthetic:demo", "--config", path, status=2)
    assert "my.yaml" in hopmill.trainer("fit", "--config", path, status=2)
