"""How a text file is cut into fields, and where its rows start."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hopmill.errors import InputError
from pipeline.sources.tables.description import PartFile, Quotes, TableSpec
from pipeline.sources.tables.infer.header import Head
from pipeline.sources.tables.numbers import looks_numeric
from pipeline.sources.tables.records import COMMENT, MARKED, WHITESPACE, Dialect, Line, Records
from pipeline.sources.tables.table import find_format
from pipeline.sources.tables.text import TextFile, TextStream

SEPARATORS = {
    "\t": "tabs",
    ",": "commas",
    ";": "semicolons",
    "|": "bars",
    "\x01": "Ctrl-A",
    "\x1f": "unit separators",
    " ": "spaces",
}
MAX_LINES = 500
# The first line of KONECT's and Matrix Market's files.
KONECT = re.compile(rb"% ?(sym|asym|bip) ")
MATRIX_MARKET = re.compile(rb"%%MatrixMarket matrix coordinate", re.I)
NETWORKX = re.compile(rb"[^\s,;]+ [^\s,;]+ \{.*\}\r?\n")  # Two ends, and their attributes.


def infer_dialect(
    key: str, spec: TableSpec, parts: Sequence[PartFile], ids: Collection[str]
) -> TableSpec:
    """The spec with its dialect filled in, from the first file that has anything in it."""
    for part in parts:
        source, kind = find_format(part.file, may_be_sparse=key != "edges")
        if kind is not TextFile:
            return spec
        text, is_whole = TextStream(source, spec.encoding).sample()
        sample = _Text(source.name, text, is_whole, spec)
        is_published = key == "edges" and (KONECT.match(text) or MATRIX_MARKET.match(text))
        if text.startswith(b"%%MatrixMarket") and not is_published:
            raise InputError(
                f"{source.name} is a matrix in Matrix Market's format, from which only a sparse "
                "list of edges is read. Save edges as pairs, and anything else as .npy."
            )
        is_spaced = is_published or (key == "edges" and NETWORKX.match(text))
        dialect = sample.dialect(WHITESPACE if is_spaced else None, key == "edges")
        found: dict[str, Any] = {"separator": dialect.separator, "quotes": dialect.quotes}
        if lines := sample.lines(dialect):
            if is_published:
                found |= _published(text, lines)
            else:
                head = Head(source.name, dialect.separator, lines, key, spec, ids)
                found |= head.infer(sample.comment_above(dialect, lines[0]), part.is_header)
            break
        if not is_whole:
            raise InputError(
                f"{source.name} has no whole row in its first {len(text):,} bytes. Look for a "
                "quote that is never closed."
            )
    if found.get("skip_lines") and len(parts) > 1 and not spec.skip_lines:
        raise InputError(
            f"{source.name} starts with a title, and has no header. If each of the table's files "
            f"does, say `skip_lines: {found['skip_lines']}` in dataset.yaml."
        )
    stated = spec.model_dump(exclude_defaults=True)
    return spec.model_copy(update={"comments": "spaced"} | found | stated)


def _published(text: bytes, lines: list[Line]) -> dict[str, Any]:
    """The keys for a KONECT or Matrix Market file. Both number their nodes from 1."""
    found = {"header": False, "first_id": 1}
    if konect := KONECT.match(text):
        return found | {"bipartite": konect[1] == b"bip"}
    number, sizes, _ = lines[0]  # It gives the matrix's numbers of rows, columns and entries.
    return found | {"skip_lines": number, "bipartite": sizes[:1] != sizes[1:2]}


@dataclass
class _Text:
    name: str
    text: bytes
    is_whole: bool
    spec: TableSpec

    def lines(self, dialect: Dialect, malformed_too: bool = True) -> list[Line]:
        """The first lines that are neither blank nor comments."""
        records = Records.split(self.text, dialect, self.is_whole)
        content = records.content(self.spec.skip_lines)[:MAX_LINES]
        unwanted = set() if malformed_too else set(records.malformed)
        return [records.line(at) for at in content if records.lines[at] not in unwanted]

    def comment_above(self, dialect: Dialect, line: Line) -> Line | None:
        records = Records.split(self.text, dialect, self.is_whole)
        kinds = records.kinds[records.lines < line.number]
        above = [at for at, kind in enumerate(kinds) if kind in (COMMENT, MARKED)]
        return records.header(above[-1], len(line.cells)) if above else None

    def dialect(self, known: str | None, holds_edges: bool) -> Dialect:
        """The dialect that cuts the most lines into the same number of fields."""
        spec, text = self.spec, self.text
        both: list[Quotes] = ["doubled", "backslash"]
        quotings = [spec.quotes] if spec.quotes else both[: 1 + (b'\\"' in text)]
        given = spec.separator or known
        fits: dict[str, tuple[int, Dialect]] = {}
        for mark in [given] if given else [s for s in SEPARATORS if s.encode() in text or s == ","]:
            dialects = [Dialect(mark, quotes, spec.comments is not False) for quotes in quotings]
            fits[mark] = max(((self._fit(each), each) for each in dialects), key=lambda f: f[0])
        padded = re.findall(rb"(?m)^.*?([,;|] | [,;|])", text)[:MAX_LINES]
        if not given and " " in fits and 2 * len(padded) > fits[" "][0]:
            del fits[" "]  # The spaces are padding, as in `a, b`.

        most = max(lines for lines, _ in fits.values())
        best = [separator for separator, (lines, _) in fits.items() if lines == most]
        if not most:  # One column.
            return fits[given or ","][1]
        if holds_edges and best == ["\t", " "]:  # As in `1 2<tab>0.5`.
            cells = (cell for line in self.lines(fits[" "][1])[1:] for cell in line.cells)
            if all(map(looks_numeric, cells)) and self._has_spaces(fits["\t"][1]):
                best = [" "]
        if best[0] in ",;" and " " in best:
            best.remove(" ")
        if best[0] == "," and len(best) > 1 and not re.search(rb"(?<!\d),|,(?!\d)", text):
            best.remove(",")  # They are decimal commas.
        if controls := [separator for separator in best if separator < " "]:
            return fits[controls[-1]][1]
        if len(best) > 1:
            raise InputError(
                f"{self.name}, line 1: the fields could be separated by {SEPARATORS[best[0]]} or "
                f"by {SEPARATORS[best[1]]}. Say which in dataset.yaml, such as "
                f'`separator: "{best[0]}"`.'
            )
        return fits[best[0]][1]

    def _has_spaces(self, dialect: Dialect) -> bool:
        return all(" " in "".join(line.cells[:2]) for line in self.lines(dialect)[1:])

    def _fit(self, dialect: Dialect) -> int:
        """The most lines whose records have one width, if that is more than one field."""
        widths: Counter[int] = Counter()
        for _, cells, _ in reversed(self.lines(dialect, malformed_too=False)):
            widths[len(cells)] += 1 + "".join(cells).count("\n")
        width, lines = (*widths.most_common(1), (0, 0))[0]
        return lines if width > 1 else 0
