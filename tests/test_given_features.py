"""A column that the user gave is read, or the run stops. Random features never take its place."""


import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.sources.tables import schema
from tests.support.tables import by_id, manifest_of, write_files

VECTORS = np.array([[1.5, 0, 10], [0, 0, -2.25], [3.5, 4, 0], [0.5, 0, 1]])
EDGES = "source,target\na,b\nc,d\n"
AS_GIVEN = {"ingest.missing_features": -1}


def nodes_with(toy, suffix, **columns):
    write_files(toy, edges_csv=EDGES)
    table = pa.table({"id": [*"abcd"], **columns})
    if suffix == "csv":
        table.to_pandas().to_csv(toy / "nodes.csv", index=False)
    else:
        pq.write_table(table, toy / "nodes.parquet")
    return toy


def features(hopmill, toy):
    hopmill.run(toy, settings=AS_GIVEN)
    return by_id(hopmill.bundle(), "hop_0").to_numpy()


def joined(separator, form="{}", item="{}"):
    return lambda row: form.format(separator.join(map(item.format, row)))


def pairs(row, first, form):
    return [form.format(at + first, value) for at, value in enumerate(row) if value]


SPELLINGS = {
    "DGL": joined(", "),
    "commas": joined(","),
    "spaces": joined(" "),
    "Neo4j": joined(";"),
    "decimal commas": lambda row: joined(";")(row).replace(".", ","),
    "bars": joined("|"),
    "Hive": joined("\x02"),
    "Postgres": joined(",", "{{{}}}"),
    "a tuple": joined(", ", "({})"),
    "Gephi": joined(", ", "<[{}]>"),
    "R": joined(", ", "c({})"),
    "SQL": joined(",", "ARRAY[{}]"),
    "JSON strings": joined(",", "[{}]", '"{}"'),
    "a matrix of one row": joined(", ", "[[{}]]"),
    "NumPy's scalars": joined(", ", "[{}]", "np.float64({})"),
    "NumPy": lambda row: repr(np.float32(row)),
    "torch": joined(", ", "tensor([{}], device='cuda:0')"),
    "Spark": lambda row: f"(3,{np.flatnonzero(row).tolist()},{row[row != 0].tolist()})",
    "PySpark": lambda row: f"SparseVector(3, {{{', '.join(pairs(row, 0, '{}: {}'))}}})",
    "pgvector": lambda row: f"{{{','.join(pairs(row, 1, '{}:{}'))}}}/3",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_vector_as_text(hopmill, toy, spelling):
    cells = [*map(SPELLINGS[spelling], VECTORS[:3]), None]
    found = features(hopmill, nodes_with(toy, "csv", vector=cells))
    np.testing.assert_array_equal(found, [*VECTORS[:3], [-1] * 3])


def test_a_string_of_bits_is_a_vector(hopmill, toy):
    bits = np.random.default_rng(0).integers(2, size=(4, 40))
    cells = ["".join(map(str, row)) for row in bits]
    np.testing.assert_array_equal(features(hopmill, nodes_with(toy, "csv", print=cells)), bits)


def spark_vector(row):
    if row[1]:
        return {"type": 1, "size": None, "indices": None, "values": row.tolist()}
    places = np.flatnonzero(row)
    return {"type": 0, "size": 3, "indices": places.tolist(), "values": row[places].tolist()}


@pytest.mark.parametrize(
    "cells",
    [
        [spark_vector(row) for row in VECTORS],
        [{"list": [{"element": value} for value in row]} for row in VECTORS.tolist()],
        [{"first": x, "name": f"Ann {x}", "rest": [y, z]} for x, y, z in VECTORS.tolist()],
        [[row[:1], row[1:]] for row in VECTORS.tolist()],
        VECTORS.astype(str).tolist(),
        pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS),
    ],
    ids=["Spark", "BigQuery", "a struct", "nested lists", "a list of text", "a tensor"],
)
def test_a_vector_in_parquet(hopmill, toy, cells):
    np.testing.assert_array_equal(features(hopmill, nodes_with(toy, "parquet", v=cells)), VECTORS)


@pytest.mark.parametrize(
    "cells",
    [
        ["555 123 4567", "555 987 6543", "212 555 1212", "212 555 3434"],
        ["1;5;9", "4", "2;7", "3;4;5;6"],
        ["{a,b}", "{c,d}", "{a,d}", "{b,c}"],
        ["12 High St", "9 Low Rd", "1 Mid Ave", "4 End Ln"],
    ],
)
def test_text_with_numbers_in_it_is_no_feature(hopmill, toy, cells):
    found = features(hopmill, nodes_with(toy, "csv", x=[1, 2, 3, 4], other=cells))
    np.testing.assert_array_equal(found, [[1], [2], [3], [4]])


def test_f_and_m_are_categories_and_no_truths(hopmill, toy):
    hopmill.run(nodes_with(toy, "csv", sex=["f", "m", "f", "m"]))
    assert manifest_of(hopmill.bundle())["feature_names"][-1] == "sex=(other)"


@pytest.mark.parametrize(("yes", "no"), ["tf", "TF", "YN", ("yes", "no"), ("on", "off")])
def test_truths_as_databases_write_them(hopmill, toy, yes, no):
    found = features(hopmill, nodes_with(toy, "csv", vip=[no, yes, None, no], rare=[no] * 4))
    np.testing.assert_array_equal(found.T, [[0, 1, -1, 0], [0] * 4])


@pytest.mark.parametrize("values", [[5.5, 6], [[5.5, 1], [6, 2]]], ids=["numbers", "lists"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("order", ["01", "10"])
@pytest.mark.parametrize("sampled_rows", [1, 100])
def test_a_column_that_one_file_has_no_value_of(
    hopmill, toy, values, suffix, order, sampled_rows, monkeypatch
):
    monkeypatch.setattr(schema, "SAMPLE_ROWS", sampled_rows)
    (write_files(toy, edges_csv=EDGES) / "nodes").mkdir()
    for name, ids, cells in zip(order, ("ab", "cd"), ([None, None], values), strict=True):
        frame = pd.DataFrame({"id": [*ids], "g": cells})
        getattr(frame, f"to_{suffix}")(toy / "nodes" / f"{name}.{suffix}", index=False)
    hopmill.run(toy, settings=AS_GIVEN)
    found = by_id(hopmill.bundle(), "hop_0")
    np.testing.assert_array_equal(found.loc[[*"cd"]], np.reshape(values, (2, -1)))
    assert (found.loc[[*"ab"]] == -1).all(axis=None)


@pytest.mark.parametrize(
    "cells",
    [
        [f"{word} " * 30 for word in ("one", "two", "three", "four")],
        [f'{{"a": 1.5, "b": {b}}}' for b in range(4)],
        [f"{amount} EUR" for amount in (13, 7, 250, 4)],
        [np.float32(row).repeat(4).tobytes() for row in VECTORS],
        pa.array([[("a", 1.5)]] * 4, pa.map_(pa.string(), pa.float64())),
    ],
    ids=[
        "prose",
        "JSON",
        "amounts",
        "bytes",
        "a map",
    ],
)
def test_random_features_do_not_stand_in_for_a_column(hopmill, refused, toy, cells):
    refused(nodes_with(toy, "parquet", given=cells), "column 'given' of nodes.parquet", "ignore")
    hopmill.run(write_files(toy, dataset_yaml="nodes: {ignore: given}"))
    assert manifest_of(hopmill.bundle())["feature_names"][0] == "random0[0]"


def test_a_structs_fields_are_columns_with_their_own_names(hopmill, toy):
    labels = [0, 1, 1, 0]
    cells = [{"a": 2 * row, "label": label, "z": row} for row, label in enumerate(labels)]
    found = features(hopmill, nodes_with(toy, "parquet", label=labels, props=cells, x=[5] * 4))
    assert manifest_of(hopmill.bundle())["feature_names"] == ["props.a", "props.z", "x"]
    np.testing.assert_array_equal(found.T, [[0, 2, 4, 6], [0, 1, 2, 3], [5] * 4])
    assert features(hopmill, write_files(toy, dataset_yaml="nodes: {ignore: props}")).shape == (
        4,
        1,
    )


def test_the_mean_does_not_erase_a_flag_that_is_blank_when_off(hopmill, toy):
    nodes_with(toy, "csv", split=["train"] * 4, vip=["Y", None, "Y", None])
    hopmill.run(toy, settings={"ingest.missing_features": "mean"})
    assert list(by_id(hopmill.bundle(), "hop_0")[0]) == [1, 0, 1, 0]


def test_like_fills_a_column_that_this_export_has_no_value_of(hopmill, toy, tmp_path):
    features(hopmill, nodes_with(toy, "csv", x=[1, 2, 3, 4], y=[5, 6, 7, 8]))
    later = nodes_with(tmp_path / "later", "csv", x=[1, 2, 3, 4], y=[None] * 4)
    hopmill.run(later, "--like", hopmill.bundle())
    assert list(by_id(hopmill.bundle("later"), "hop_0")[1]) == [-1] * 4


def test_columns_with_names_like_those_of_an_index(hopmill, toy):
    nodes_with(toy, "csv", level1=[1, 2, 3, 4], level_0=[0, 1, 2, 3], index=[7, 7, 7, 7])
    np.testing.assert_array_equal(features(hopmill, toy).T, [[1, 2, 3, 4], [7] * 4])


def test_a_vectors_points_are_decimal_whatever_the_tables_mark(hopmill, toy):
    nodes_with(toy, "csv", v=["[1.234, 0.5]", "[null, 1]", "[-nan, 1]", "[2, 1]"])
    found = features(hopmill, write_files(toy, dataset_yaml="nodes: {decimal: ','}"))
    np.testing.assert_array_equal(found[:, 0], np.float32([1.234, -1, -1, 2]))


def test_names_are_no_features_that_could_be_lost(hopmill, toy):
    hopmill.run(nodes_with(toy, "csv", name=["Ann", "Bo", "Cy", "Di"]))
    assert manifest_of(hopmill.bundle())["feature_names"][0] == "random0[0]"


@pytest.mark.parametrize("name", ["embeddings.npy", "node_features.npy", "x.npy"])
def test_random_features_do_not_stand_in_for_a_file(hopmill, refused, toy, name):
    np.save(nodes_with(toy, "csv") / name, VECTORS)
    refused(toy, f"`features: {name}`", "`features: none`")
    found = features(hopmill, write_files(toy, dataset_yaml=f"features: {name}"))
    np.testing.assert_array_equal(found, VECTORS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["51,000.5", "1,500", "7", "1,234,567"], [51000.5, 1500, 7, 1234567]),
        (["51.000,5", "1.500", "7", "0,25"], [51000.5, 1500, 7, 0.25]),
    ],
)
def test_thousands_that_other_cells_make_clear(hopmill, toy, cells, values):
    np.testing.assert_array_equal(features(hopmill, nodes_with(toy, "csv", x=cells))[:, 0], values)


def test_each_column_may_have_its_own_decimal_mark(hopmill, toy):
    nodes_with(toy, "csv", x=["0,5", "1,234", "1", "2"], y=["0.5", "1.234", "1", "2"])
    np.testing.assert_array_equal(features(hopmill, toy).T, np.float32([[0.5, 1.234, 1, 2]] * 2))


def test_a_joined_table_keeps_its_precision_until_it_is_stored(hopmill, refused, toy):
    write_files(nodes_with(toy, "csv"), features_csv="id,x\nd,1\nc,1\nb,1e39\na,1\n")
    refused(toy, "features.csv, line 4: the feature 'x' is 1e+39", settings=AS_GIVEN)
