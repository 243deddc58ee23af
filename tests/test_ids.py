"""Ids stay as they were written, from the files to the predictions."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.stages.ingest.hashed import number_hashes
from pipeline.stages.ingest.nodes import IdIndex, hashes_of
from tests.support.graphs import random_graph
from tests.support.tables import Tables, assert_tables_match, by_id, write_files


def test_an_unknown_endpoint_is_named_or_dropped(hopmill, refused, toy):
    write_files(toy, nodes_csv="id\na\nb\n", edges_csv="source,target\na,b\nb,z\n")
    refused(toy, "edges.csv, line 3: the target 'z' is not a node in nodes.csv")
    report = hopmill.run(toy, settings={"ingest.unknown_endpoints": "drop"})
    assert report["stages"]["ingest"]["dropped_edges"] == 1
    assert by_id(hopmill.bundle(), "degree")[0].to_dict() == {"a": 1, "b": 1}


@pytest.mark.parametrize("model", ["conv", "seignn"])
def test_007_and_7_stay_apart_each_with_its_own_prediction(hopmill, toy, tmp_path, model):
    write_files(
        toy,
        nodes_csv="id,label,split,x\n007,p,train,1\n7,q,train,-1\nx,q,valid,-1\nb2,p,valid,1\n",
        edges_csv="source,target\n007,b2\n7,x\n",
    )
    hopmill.run(toy, "--stage", "neighbor2seq", "--stage", "ppr", settings={"partition.parts": 2})
    hopmill.trainer("fit", "--model", model, settings={"dropout": 0, "averaging": 0})
    hopmill.predict(tmp_path / "out.parquet")
    predicted = pd.read_parquet(tmp_path / "out.parquet").set_index("id").prediction
    assert predicted.to_dict() == {"007": "p", "7": "q", "x": "q", "b2": "p"}


def test_a_duplicate_id_names_both_lines(refused, tables, toy):
    tables.nodes.loc[37, "id"] = tables.nodes.id[2]
    refused(tables.write(toy), "nodes.csv, line 39: the id", "duplicate", "nodes.csv, line 4.")


def test_an_empty_id(refused, tables, toy):
    tables.nodes.loc[20, "id"] = None
    refused(tables.write(toy, "parquet"), "nodes.parquet, row 21: the id is empty")


@pytest.mark.parametrize(
    ("id_", "endpoint", "matches"),
    [
        ("2746", "2746.0", True),
        ("2746", "2746.00", True),
        ("-3", "-3.0", True),
        ("2746", "2.746000000000000000e+03", True),
        ("2746.0", "2746", True),
        ("7", "007", False),
        ("007", "007.0", False),
        ("7", "7.5", False),
        ("1000", "1e3", False),
        ("1", "1,000", False),
        ("a", "A", False),
        ("9007199254740992", "9007199254740992.0", False),
    ],
)
def test_when_an_endpoint_matches_an_id(hopmill, toy, id_, endpoint, matches):
    write_files(toy, nodes_csv=f"id\nx\n{id_}\n", edges_csv=f"source;target\nx;{endpoint}\n")
    hopmill.run(toy, settings={"ingest.unknown_endpoints": "drop"})
    assert by_id(hopmill.bundle(), "degree")[0].to_dict() == {"x": matches, id_: matches}


def test_an_id_as_written_comes_first(hopmill, toy):
    hopmill.run(write_files(toy, nodes_csv="id\n1\n1.0\nx\n", edges_csv="source,target\nx,1.0\n"))
    assert by_id(hopmill.bundle(), "degree")[0].to_dict() == {"1": 0, "1.0": 1, "x": 1}


def test_without_a_node_table_a_float_column_names_the_same_nodes(hopmill, toy):
    hopmill.run(write_files(toy, edges_csv="source,target\n1,2.0\n2,1.0\n01,1.0\n"))
    assert by_id(hopmill.bundle(), "degree")[0].to_dict() == {"1": 2, "2.0": 1, "01": 1}


def test_parquet_integers_stay_integers_and_floats_must_be_exact(hopmill, small_graph, toy):
    ids = 2**53 - np.arange(1, 41)
    tables = Tables.of(small_graph, ids)
    tables.edges = tables.edges.astype({"target": float})
    hopmill.run(tables.write(toy, "parquet"))
    assert_tables_match(hopmill.bundle(), small_graph, ids)
    tables.edges.loc[4, "target"] = 2.0**53
    assert "row 5: the id" in hopmill.run(tables.write(toy, "parquet"), status=2)


AWKWARD = ["Zoë", 'say "hi"', "a,b", "=1+1", "@x", "+x", "-x", "-5", "二", "two\nlines", "NA", "'q"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_awkward_ids_and_classes_reach_the_predictions(hopmill, toy, tmp_path, suffix):
    graph = random_graph(0, nodes=60, edges=0, features=3, targets=60)
    graph.features = np.eye(3)[graph.labels[:, 0].astype(int)]
    tables = Tables.of(graph, AWKWARD + [f"n{node}" for node in range(60 - len(AWKWARD))])
    names = {"cat": "=cmd|' /C calc'!A0", "dog": 'é, "x"', "emu": "plain"}
    tables.nodes["label"] = tables.nodes.label.map(names)
    hopmill.run(tables.write(toy, suffix))
    hopmill.trainer("fit", settings={"dropout": 0, "averaging": 0, "learning_rate": 0.02})
    expected = dict(zip(tables.nodes.id, tables.nodes.label, strict=True))

    assert "Escaped" not in hopmill.predict(tmp_path / "out.parquet")
    assert (
        pd.read_parquet(tmp_path / "out.parquet").set_index("id").prediction.to_dict() == expected
    )
    assert "Escaped 44 ids or class names" in hopmill.predict(tmp_path / "out.csv")
    formulas = {"=1+1", "@x", "+x", "-x", names["cat"]}
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row[:2] for row in csv.reader(file)][1:] == [
            ["'" * (text in formulas) + text for text in pair] for pair in expected.items()
        ]


@given(st.lists(st.text("ab\0é", max_size=20)), st.lists(st.text("ab\0é", max_size=20)))
def test_the_index_agrees_with_a_dictionary(added, wanted):
    numbers = {id_: node for node, id_ in enumerate(dict.fromkeys(added))}
    index = IdIndex(len(added), as_whole=False)
    assert index.add(pa.array(added, pa.string())).sum() == len(numbers)
    index.enlarge(2 * len(added))
    found = index.find(pa.array(["", *wanted, *added])[1:])
    assert list(found) == [numbers.get(id_, -1) for id_ in wanted + added]


def test_a_nodes_number_hashes_as_its_digits_do():
    digits = pa.array([str(node) for node in range(95, 1005)])
    np.testing.assert_array_equal(np.vstack([*number_hashes(95, 1005)]), hashes_of(digits, False))
