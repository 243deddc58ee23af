"""Text as people save it gives the clean file's graph, or an error with file, line and cause."""

import csv
import gzip
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.sources.tables import text as text_files
from pipeline.sources.tables.records import Dialect, Records, TextPiece
from tests.support.tables import (
    assert_inspection_gives_the_same,
    assert_tables_match,
    by_id,
    write_files,
)

NO_FILLING = {"ingest.missing_features": "error"}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(text_files, "TEXT_BYTES", 61)


def on_header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


def in_the_middle(line):
    return lambda text: text.replace("\nu1", f"\n{line or text.split()[0]}\nu1")


def padded(text):
    commas = "," * text.split()[0].count(",")
    return f"Weekly export{commas}\n{commas}\n{text}{commas}\n{commas}\n"


def with_index(name):
    return lambda text: "".join(
        f"{row - 1 if row else name},{line}\n" for row, line in enumerate(text.split())
    )


SAVED_FORMS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "bars": lambda text: text.replace(",", "|"),
    "padded bars": lambda text: text.replace(",", " | "),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",,", ",none,").replace(",", "   "),
    "a space after each comma": lambda text: text.replace(",", ", "),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "capitals": lambda text: (
        on_header(str.upper)(text).replace("train", "Train").replace("valid", "VAL")
    ),
    "a byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "comments": lambda text: '# "A, b\n%% c\n' + in_the_middle("# u1,u2")(text),
    "a commented header": lambda text: "# Made today\n# " + text,
    "a title": lambda text: "Weekly export\n\n" + text,
    "a title with a comma": lambda text: "Accounts, week 3\n" + text,
    "a spreadsheet's padding": padded,
    "a separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "a pandas index": with_index(""),
    "a pandas index read back": with_index("Unnamed: 0"),
    "a separator at each end of line": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "files joined": in_the_middle(None),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_the_same_graph(hopmill, small_graph, tables, toy, form, monkeypatch):
    for path in tables.write(toy).iterdir():
        path.write_bytes(SAVED_FORMS[form](path.read_text()).encode())
    hopmill.run(toy, settings={"csr.direction": "in"})
    assert_tables_match(hopmill.bundle(), small_graph, direction="in")
    monkeypatch.setattr(text_files, "TEXT_BYTES", 1 << 16)  # One piece must give the same too.
    assert_inspection_gives_the_same(hopmill, toy, settings={"csr.direction": "in"})


def test_no_header(hopmill, refused, small_graph, tables, toy):
    tables.write(toy, header=False)
    refused(toy, "nodes.csv, line 1", "which columns are the id and the label?")
    hopmill.run(write_files(toy, dataset_yaml="nodes: {id: 0, label: 1, split: 2}"))
    assert_tables_match(hopmill.bundle(), small_graph)


@pytest.mark.parametrize("row", [0, 1, 12])
def test_a_row_with_a_cell_named_like_a_column_is_no_header(hopmill, toy, row):
    rows = "".join(f"u{node},{'ID' if node == row else 'DE'}\n" for node in range(20))
    write_files(toy, labels_csv=rows, edges_csv="".join(f"u{node},u0\n" for node in range(20)))
    hopmill.run(toy)
    assert by_id(hopmill.bundle(), "labels")[0].to_dict() == {f"u{n}": n == row for n in range(20)}


def test_a_later_file_with_another_header(refused, toy):
    write_files(toy / "edges", a_csv="payer,payee\nu1,u2\n", b_csv="sender,receiver\nu2,u3\n")
    refused(toy, "b.csv, line 1: 'sender,receiver' is a header, and is not that of the")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(hopmill, refused, toy, encoding):
    write_files(toy, edges_csv="source,target\nZoë,Al\n".encode(encoding))
    refused(toy, f"edges.csv, line {1 + (encoding == 'cp1252')}: this is not UTF-8")
    hopmill.run(write_files(toy, dataset_yaml=f"edges: {{encoding: {encoding}}}"))
    assert list(by_id(hopmill.bundle(), "degree").index) == ["Zoë", "Al"]


@pytest.mark.parametrize(
    ("text", "description", "ids"),
    [
        ("payer,payee\n1,2\n2,3\n", "", "1 2 3"),
        ("payer,payee\nu1,u2\nu2,u3\n", "", "u1 u2 u3"),
        ("u1,u2\nu3,u4\n", "", "u1 u2 u3 u4"),
        ("0,1\n1,2\n", "", "0 1 2"),
        ("0,1\nann,bo\n", "", "ann bo"),
        (",0,1\n0,5,6\n1,6,7\n", "", "5 6 7"),
        ("ann,bo\nbo,cy\n", "", "ann bo cy"),
        ("ann,bo\ncy,di\n", "header: false", "ann bo cy di"),
        ("ann,bo\ncy,di\n", "header: true", "cy di"),
        ("My graph of today\n5 6\n6 7\n", "", "5 6 7"),
        ("3\n5 6\n6 7\n", "skip_lines: 1", "5 6 7"),
        ("5 6 0.5\n6 7 0.1\n", "", "5 6 7"),
        ("5;6;0,5\n6;7;0,1\n", "", "5 6 7"),
        ("target,source\nb,a\n", "", "a b"),
        ("source,target\n#a,#b\n", "comments: false", "#a #b"),
        ("source,target\n#a,#b\nc,d\n", "comments: true", "c d"),
        ('source,target\n"a\\"b",c\n', "", 'a"b c'),
        ('source,target\n"a\\",c\n', "", "a\\ c"),
        ('source\ttarget\n"a"b\tc\n', "quotes: none", '"a"b c'),
        ("source target\np|1|x p|2|y\n", "", "p|1|x p|2|y"),
        ("p|1|x p|2|y\n", "separator: whitespace, header: false", "p|1|x p|2|y"),
        ("source,target\nNA,null\nnan,None\n", "", "NA null nan None"),
    ],
)
def test_which_lines_are_edges(hopmill, toy, text, description, ids):
    hopmill.run(write_files(toy, edges_csv=text, dataset_yaml=f"edges: {{{description}}}"))
    assert list(by_id(hopmill.bundle(), "degree").index) == ids.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ann,bo\ncy,di\n", "line 1: 'ann,bo' could be a header or a row"),
        ("5,six\n6,7\n7,8\n", "line 1: '5,six' could be a header or a row"),
        ("5\n5,6\n6,7\n", "line 1: '5' comes before the table, and could be a row"),
        ("5,6\nsource,target\n6,7\n", "line 1: '5,6' comes before the table"),
        ("u1,u2\nu3,u4,x\nu5,u6,x\n", "line 1: 'u1,u2' has 2 fields, and the table has 3"),
        ("source,target\na,b\n\nc,d,e\nf,g\n", "line 4: 'c,d,e' has 3 fields, and the table has 2"),
        ("source,target\na,b,1\nc,d,2\n", "line 2: 'a,b,1' has 3 fields, and the table has 2"),
        ('source,target\n"a\nb",c\nd\n', "line 4: 'd' has 1 field"),
        ("source,target\na,b\n#c,d\n", "line 3: '#c,d' could be a comment, or a row"),
        ('source,target\na,b\n"c,d\ne,f\n', "line 3: a quote is not closed"),
        ("source,target\na,b\nc,\n", "line 3: the target is empty"),
        ("p|1|x p|2|y\n", "could be separated by bars or by spaces"),
        ("0,5,6\n1,6,7\n2,7,8\n", "the first column could be sources, or count the rows"),
        ("txn,payer,payee\n9,1,2\n", "`edges: {source: COLUMN, target: COLUMN}`"),
        ("9,5,6\n4,6,7\n2,7,8\n", "the first column could be sources, or count the rows"),
        ("source,target\na,b\nc,\\N\n", "line 3: the target '\\\\N' is not a node"),
        ("source,target\n1,2\n3,4.00012E+15\n", "line 3: the id '4.00012E+15' has been rounded"),
        ("", "edges.csv is empty"),
        ("source,target\n", "has no rows"),
    ],
)
def test_edges_that_are_wrong_or_ambiguous(refused, toy, text, message):
    refused(write_files(toy, edges_csv=text), "edges.csv", message)


def with_feature(toy, cells, description=""):
    rows = "".join(f"{id_};{cell}\n" for id_, cell in zip("abc", cells, strict=True))
    description = f"nodes: {{{description}}}"
    return write_files(toy, nodes_csv="id;x\n" + rows, edges_csv="a,b\n", dataset_yaml=description)


@pytest.mark.parametrize(
    ("cells", "description", "values"),
    [
        (["1,234", "0,5", "7"], "", [1.234, 0.5, 7]),
        (["1.234", "+.5", "1E3"], "", [1.234, 0.5, 1000]),
        (["1,234", "1,234.5", "7"], "decimal: .", [1234, 1234.5, 7]),
        (["1.234", "1.234,5", "1,234"], "decimal: ','", [1234, 1234.5, 1.234]),
        (["True", "FALSE", "true"], "", [1, 0, 1]),
    ],
)
def test_numbers(hopmill, toy, cells, description, values):
    hopmill.run(with_feature(toy, cells, description))
    np.testing.assert_array_equal(by_id(hopmill.bundle(), "hop_0")[0], np.float32(values))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "two", "3"], "line 3, column 'x': 'two' is not a plain number"),
        (["one", "2", "3"], "line 2, column 'x': 'one' is not a plain number"),
        (["$1", "$2", "$3"], "line 2, column 'x': '$1' is not a plain number"),
        (["1", "2", "1,234"], "line 4, column 'x': '1,234' could have a decimal mark or a"),
        (["0,5", "1.234", "3"], "line 3, column 'x': '1.234' could have a decimal mark or a"),
        (["950", "51.000", "1.200"], "line 3, column 'x': '51.000' could have a decimal mark"),
        (["1", "", "3"], "line 3: the feature 'x' is NaN or empty. To fill missing values"),
        (["1", "N/A", "3"], "line 3: the feature 'x' is NaN or empty"),
        (["1", "inf", "3"], "line 3: the feature 'x' is inf"),
        (["1", "1e39", "3"], "fit float32"),
        (["[1 2]", "[3]", "[4 5]"], "line 3, column 'x': the list has 1 values"),
        (["[1 ... 2]"] * 3, "'...' is not a plain number"),
    ],
)
def test_cells_that_are_no_numbers(refused, toy, cells, message):
    refused(with_feature(toy, cells), "nodes.csv", message, settings=NO_FILLING)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nodes_csv": "id,split\na,train\nb,holdout\n"}, "line 3: the split is 'holdout'"),
        ({"nodes_csv": "account,x\n1,5\n2,5\n"}, "no column is named id"),
        ({"nodes_csv": 'id,x,y\na,"1,2","51,000"\nb,1,2\n'}, "'51,000' could have a decimal"),
        ({"nodes_csv": "id,x\na,1\nb,2\nTotal,3\n"}, "line 4: the last row looks like"),
        ({"nodes_csv": "id,label\na,0\nb,1\nc,0\nd,1\ne,tbd\n"}, "'tbd' is a word among numbers"),
        ({"nodes_csv": "id,x,x\na,1,2\nb,1,2\n"}, "two columns are named 'x'"),
        ({"nodes_csv": "id,train_mask,test_mask\na,1,1\nb,0,1\n"}, "at most one may be true"),
        ({"features_csv": "7,0.5\n8,0.5\n9,0.5\n"}, "column 0 of features.csv could be ids"),
        ({"labels_csv": "id,label\na,0\nb,1\nz,0\n"}, "line 4: 'z' is not a node in the edges"),
        ({"labels_csv": "id,label\na,0\nb,1\na,1\n"}, "line 4: the id 'a' is a duplicate"),
        ({"nodes_csv": "id\na\nb\n", "labels_csv": "0\n1\n1\n"}, "has 3 rows, and there are 2"),
        ({"nodes_csv": "id\na\nb\n", "features_csv": "id,x\na,1\n"}, "no row for the node 'b'"),
        ({"edges_tsv": "a\tb\n"}, "hold the same thing"),
        ({"nodes_csv_gz": gzip.compress(b"id\na\nb\n")[:-9]}, "nodes.csv.gz is cut off"),
        ({"nodes_parquet": b"PAR1 and no more"}, "nodes.parquet is cut off or damaged"),
        (
            {"dataset_yaml": "edge: edges.csv"},
            "dataset.yaml, line 1: Unknown key 'edge'. Did you mean edges?",
        ),
        ({"dataset_yaml": "edges: {src: 0}"}, "Did you mean edges.source?"),
        ({"dataset_yaml": "edges: {source: payer}"}, "edges.source is 'payer', and there is no"),
        ({"dataset_yaml": "edges: {header: maybe}"}, "edges.header is not valid"),
        ({"dataset_yaml": "nodes: people.csv"}, "people.csv is missing"),
        ({"dataset_yaml": "settings: {hops: 2}"}, "Did you mean neighbor2seq.hops?"),
        ({"dataset_yaml": "nodes:"}, "nodes.files is not valid"),
        ({"dataset_yaml": "edges: ["}, "cannot be read as YAML"),
    ],
)
def test_tables_that_do_not_fit_together(refused, toy, files, message):
    refused(
        write_files(toy, edges_csv="source,target\na,b\n", **files), message, settings=NO_FILLING
    )


CELLS = st.text('ab,"\\\r\n #é', max_size=5)


def parsed(text, dialect, width, cut=0):
    """Each row's cells and line, by Arrow and then by `cells`, with a piece ending at `cut`."""
    first = Records.split(text[:cut], dialect, False)
    second = Records.split(text[first.size_bytes :], dialect, True, first.next_line)
    by_arrow, by_cells = [], []
    for part in (each for each in (first, second) if len(each.lines)):
        assert not part.malformed
        rows = TextPiece("", part.lines, part.texts, dialect, width, layout=range(width))
        columns = (cells.to_pylist() for cells in rows.columns(range(width)))
        by_arrow += zip(map(list, zip(*columns, strict=True)), part.lines, strict=True)
        by_cells += zip(map(dialect.cells, part.texts.to_pylist()), part.lines, strict=True)
    assert by_arrow == by_cells
    return by_arrow


@settings(max_examples=200)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=5), st.booleans(), st.data())
def test_rows_are_those_that_the_csv_module_wrote_wherever_a_piece_ends(rows, is_spark, data):
    file, options = io.StringIO(), {"doublequote": False, "escapechar": "\\"} if is_spark else {}
    csv.writer(file, quoting=csv.QUOTE_ALL, **options).writerows(rows)
    text = file.getvalue().encode()
    reader, expected, line = csv.reader(io.StringIO(file.getvalue(), newline=""), **options), [], 1
    for row in reader:
        expected.append((row, line))
        line = reader.line_num + 1
    dialect = Dialect(",", "backslash" if is_spark else "doubled")
    assert parsed(text, dialect, 3, data.draw(st.integers(0, len(text)))) == expected


@settings(max_examples=100)
@given(st.data(), st.sampled_from([" ", ",", "\t"]))
def test_padding_is_no_part_of_a_field_unless_it_is_in_quotes(data, separator):
    words = st.sampled_from(["a", "b1", 'c"d', '" e "', '"f,\tg"'])
    rows = data.draw(st.lists(st.tuples(words, words), min_size=1, max_size=4))
    padding = st.text(" " if separator == "\t" else " \t", max_size=2)
    lines = (
        separator.join(data.draw(padding) + cell + data.draw(padding) for cell in row)
        for row in rows
    )
    found = parsed("\r\n".join(lines).encode(), Dialect(separator), 2)
    assert [row for row, _ in found] == [[cell.strip('"') for cell in row] for row in rows]
