"""Files as other tools write them give the graph that they hold, or an error that names the key."""

import datetime
import decimal
import hashlib
import io
import pickle
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

from tests.support.tables import assert_inspection_gives_the_same, by_id, labels_by_id, write_files

PAIRS = [(0, 1), (0, 2), (1, 2), (2, 3), (3, 4), (4, 5), (4, 6), (5, 6), (6, 7)]
DEGREES = [2, 2, 3, 2, 3, 2, 3, 1]
MATRIX = scipy.sparse.coo_array(([1] * 9, tuple(zip(*PAIRS, strict=True))), (8, 8)).toarray()
MATRIX += MATRIX.T
FEATURES = np.arange(16.0).reshape(8, 2)


def lines(form, first=1, pairs=PAIRS):
    return "".join(form.format(a + first, b + first, row + 1) for row, (a, b) in enumerate(pairs))


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def degrees(hopmill):
    return {str(id_): degree for id_, degree in by_id(hopmill.bundle(), "degree")[0].items()}


def numbered(first):
    return {str(first + node): degree for node, degree in enumerate(DEGREES)}


@pytest.mark.parametrize(
    "files",
    [
        {"out_net": "% sym positive\n" + lines("{} {}\t1\t99{}\n")},
        {"out_net": "% asym unweighted\n% 9 8 8\n" + lines("{} {} \n")},
        {"edges_txt": lines("{} {}\t0.5\n")},
        {"edges_txt": lines("{}\t{}\t0.5 7\n")},
        {"edges_txt": lines("{}\x01{}\n")},
        {"edges_txt": lines("{} {} {{'weight': 1, 'at': {}}}\n")},
        {"edges_csv": "source,target\n------,------\n" + lines("{},{}\n")},
        {"edges_csv": "source,target,note\n" + lines('{},{},"a b\nc d\ne f\ng h"\n')},
        {"edges_txt": f"# {'licence ' * 100}\n" * 100 + lines("{} {}\n")},
        {"edges_txt": '"a" "b"\n' + lines('"{2}" {0} {1}\n')},
        {"edges_txt": "a b\n" + lines("{2} {0} {1}\n"), "dataset_yaml": "edges: {row_names: true}"},
        {"edges_csv": "~id,~from,~to,~label\n" + lines("e{2},{0},{1},pays\n")},
        {"edges_csv": ":START_ID(A),amount:float,:END_ID(A),:TYPE\n" + lines("{},0.5,{},PAYS\n")},
        {"net_mtx": saved(scipy.io.mmwrite, scipy.sparse.coo_array(MATRIX))},
        {"net_mtx": saved(scipy.io.mmwrite, scipy.sparse.coo_array(MATRIX), field="pattern")},
        {
            "pays_0_csv": lines("{},{}\n", pairs=PAIRS[:4]),
            "pays_1_csv": lines("{},{}\n", pairs=PAIRS[4:]),
            "pays_header_csv": "payer,payee\n",
            "dataset_yaml": "edges: pays.*",
        },
    ],
)
def test_the_edges_of_other_tools(hopmill, toy, files):
    hopmill.run(write_files(toy, **files))
    assert degrees(hopmill) == numbered(1)
    assert_inspection_gives_the_same(hopmill, toy)


@pytest.mark.parametrize(
    ("files", "parts"),
    [
        ({"edges_csv": saved(np.savetxt, MATRIX, "%d", ",")}, ["adjacency matrix", "source: 0"]),
        ({"edges_txt": saved(np.savetxt, MATRIX * 0.37)}, ["adjacency matrix"]),
        ({"edges_csv": saved(np.savetxt, MATRIX[:, :4], "%d", ",")}, ["adjacency matrix"]),
        ({"edges_csv": saved(pd.DataFrame(MATRIX).to_csv)}, ["adjacency matrix"]),
        ({"edges_npy": saved(np.save, MATRIX)}, ["adjacency matrix"]),
        ({"edges_npy": saved(np.save, MATRIX > 0)}, ["adjacency matrix"]),
        ({"edges_csv": saved(np.savetxt, np.transpose(PAIRS), "%d", ",")}, ["edge_index.T"]),
        ({"edges_txt": lines("u{} u{}\t1\n")}, ["every source has a ' '", "separator"]),
        ({"edges_txt": lines("{},{}\t1\n")}, ["every source has a ','", "separator"]),
        ({"edges_txt": "go up\nfrom to\nup on\n"}, ["line 1", "could be a row"]),
        (
            {"edges_csv": saved(pd.DataFrame(np.transpose(PAIRS)).to_csv, index=False)},
            ["edge_index"],
        ),
        ({"edges_csv": saved(np.savetxt, np.tile(3 * MATRIX, (5, 1)), "%d", ",")}, ["matrix"]),
        ({"edges_csv": "node,friends\n" + lines('{0},"[{1}, {2}]"\n')}, ["targets are lists"]),
        ({"edges_txt": "n0 n1 n2\nn1 n2 n3\nn2 n3 n0\nn3 n0 n1\n"}, ["its neighbours"]),
        ({"edges_txt": lines("({0}, 1) ({1}, 1) {{}}\n")}, ["separator"]),
        ({"edges_csv": "source,target\n" + lines("{},{}\n") + "3,NULL\n"}, ["line 11", "'NULL'"]),
        (
            {"edges_csv": lines("{},{}\n"), "features_mtx": saved(scipy.io.mmwrite, FEATURES)},
            ["features.mtx", ".npy"],
        ),
        (
            {
                "net_mtx": saved(scipy.io.mmwrite, scipy.sparse.coo_array(MATRIX)),
                "nodes_csv": "id\n" + "\n".join("012345678"),
            },
            ["count from 1", "`id: none`"],
        ),
        ({"edges_dat": lines("{}::{}::5\n")}, ["separator"]),
        ({"edges_txt": "from to\n" + lines("{2} {0} {1}\n")}, ["line 2", "row_names: true"]),
        ({"edges_csv": lines("{},{}\n") + "src,dst\n8,9\n"}, ["header has been read as an edge"]),
        (
            {"a_csv": lines("{},{}\n"), "b_csv": "payer,payee\n", "dataset_yaml": "edges: '*.csv'"},
            ["b.csv, line 1", "is a header"],
        ),
        ({"edges_csv": lines("{},{}\n"), "features_npz": saved(np.savez, FEATURES)}, [".npy"]),
    ],
)
def test_what_is_no_list_of_edges(hopmill, toy, files, parts):
    message = hopmill.run(write_files(toy, **files), status=2)
    assert all(part in message for part in parts), message


@pytest.mark.parametrize("content", [saved(np.savez, FEATURES), pickle.dumps(FEATURES)])
@pytest.mark.parametrize("options", ["", ", encoding: cp1252"])
def test_a_binary_file_is_not_text_in_another_encoding(hopmill, toy, content, options):
    write_files(toy, graph_bin=content, dataset_yaml=f"edges: {{files: graph.bin{options}}}")
    message = hopmill.run(toy, status=2)
    assert "graph.bin is not text, Parquet or a .npy array" in message
    assert "cp1252" not in message


@pytest.mark.parametrize(
    "pairs",
    [
        [(0, leaf) for leaf in range(200)],
        [(leaf, 0) for leaf in range(1, 200)],
        [(child // 3, child) for child in range(200)],
        [(page, (7 * page + link) % 200) for page in range(1, 50) for link in range(7)],
        np.random.default_rng(0).integers(50, size=(600, 2)).tolist(),
    ],
    ids=["a star with a loop", "a star", "a tree", "a crawl", "a graph with loops"],
)
@pytest.mark.parametrize("header", ["", "source,target\n", "follower,followee\n"])
def test_real_graphs_give_no_sign(hopmill, toy, pairs, header):
    nodes = "id\n" + "".join(f"{node}\n" for node in range(2000))
    write_files(toy, nodes_csv=nodes, edges_csv=header + lines("{},{}\n", 0, pairs))
    report = hopmill.run(toy, "--stage", "ingest", settings={"store.chunk_bytes": "1MB"})
    assert report["stages"]["ingest"]["shape"]["edges"] == len(pairs)


RATINGS = np.random.default_rng(0).integers([60, 20], size=(300, 2)).tolist()


@pytest.mark.parametrize(
    ("header", "pairs"),
    [
        ("user_id,item_id\n", [(0, 1), (1, 0), (2, 1)]),
        (":START_ID(A),:END_ID(B)\n", [(0, 1), (1, 0), (2, 1)]),
        ("", RATINGS),
        ("source,target\n", RATINGS),
        ("rater,rated\n", [pair[::-1] for pair in RATINGS]),
    ],
)
def test_two_numberings_are_not_merged(hopmill, refused, toy, header, pairs):
    refused(write_files(toy, edges_csv=header + lines("{},{}\n", 0, pairs)), "bipartite: true")
    hopmill.run(write_files(toy, dataset_yaml="edges: {bipartite: true}"))
    edges = pd.DataFrame(pairs).drop_duplicates()
    expected = edges[0].value_counts().rename(str).to_dict()
    expected |= edges[1].value_counts().rename("target:{}".format).to_dict()
    assert degrees(hopmill) == expected
    hopmill.run(write_files(toy, dataset_yaml="edges: {bipartite: false}"))
    assert len(degrees(hopmill)) == len(np.unique(pairs))


@pytest.mark.parametrize(
    "files",
    [
        {"out_net": "% bip unweighted\n1 1\n1 2\n2 2\n3 1\n3 3\n"},
        {
            "a_mtx": "%%MatrixMarket matrix coordinate pattern general\n"
            "3 4 5\n1 1\n1 2\n2 2\n3 1\n3 3"
        },
    ],
)
def test_a_file_that_says_that_it_is_bipartite(hopmill, toy, files):
    shape = hopmill.run(write_files(toy, **files))["stages"]["ingest"]["shape"]
    assert (shape["nodes"], shape["edges"]) == (6, 5)


@pytest.mark.parametrize("settings", [{}, {"ingest.unknown_endpoints": "drop"}])
def test_ids_from_one_never_shift_the_features(hopmill, toy, settings):
    write_files(toy, edges_csv=lines("{},{}\n"), features_npy=saved(np.save, FEATURES))
    message = hopmill.run(toy, status=2, settings=settings)
    assert "first_id: 1" in message
    assert "unknown_endpoints" not in message
    hopmill.run(write_files(toy, dataset_yaml="edges: {first_id: 1}"), settings=settings)
    assert degrees(hopmill) == numbered(1)
    np.testing.assert_array_equal(by_id(hopmill.bundle(), "hop_0").loc[range(1, 9)], FEATURES)


def test_matrix_market_counts_from_one(hopmill, toy):
    matrix = saved(scipy.io.mmwrite, scipy.sparse.coo_array(MATRIX))
    hopmill.run(write_files(toy, net_mtx=matrix, features_npy=saved(np.save, FEATURES)))
    assert degrees(hopmill) == numbered(1)
    np.testing.assert_array_equal(by_id(hopmill.bundle(), "hop_0").loc[range(1, 9), :1], FEATURES)


@pytest.mark.parametrize(
    ("id_form", "edges", "cause"),
    [
        ("{}", lines("{},{}\n", 0, [pair[::-1] for pair in RATINGS]), "another kind of thing"),
        ("{}", lines("{},{}\n", 0, RATINGS[:9] + [(99, 98)] * 9), "too many for slips"),
        ("{:03}", "source,target\n" + "010,011\n" * 200 + "010,7\n", "such as '007'"),
        ("u{}", "source,target\n" + "u1,u2\n" * 200 + "U1,u3\n", "spelled another way"),
    ],
)
@pytest.mark.parametrize("table", ["edges", "labels"])
def test_dropping_is_not_advised_for_many_ids_or_a_pattern(
    hopmill, toy, id_form, edges, cause, table
):
    write_files(toy, nodes_csv="id\n" + "\n".join(map(id_form.format, range(20))), edges_csv=edges)
    if table == "labels":
        ids = dict.fromkeys(edges.replace("source,target", "").replace(",", " ").split())
        rows = "".join(f"{id_},{'ab'[row % 2]}\n" for row, id_ in enumerate(ids))
        write_files(toy, edges_csv="source,target\n", labels_csv=f"id,label\n{rows}")
    message = hopmill.run(toy, status=2)
    assert table == "labels" or cause in message
    assert f"{table}.csv, line" in message
    assert "unknown_endpoints" not in message


def test_dropping_is_advised_for_a_stray_id(refused, toy):
    write_files(toy, nodes_csv="id\na\nb\n", edges_csv="source,target\n" + "a,b\n" * 9 + "a,z\n")
    refused(toy, "line 11", "ingest.unknown_endpoints=drop")


@pytest.mark.parametrize("written", ["1e+05", "1.0E5", "1.000000000000000000e+05", "100000.0"])
@pytest.mark.parametrize("nodes", [None, "100000", "1e+05"])
def test_a_whole_number_is_one_node_however_it_is_written(hopmill, toy, written, nodes):
    write_files(toy, edges_csv=f"source,target\n100000,5\n6,{written}\n")
    if nodes:
        write_files(toy, nodes_csv=f"id\n5\n6\n{nodes}\n")
    hopmill.run(toy)
    assert degrees(hopmill) == {"100000": 2, "5": 1, "6": 1}


def test_codes_that_only_look_like_numbers_stay_apart(hopmill, refused, toy):
    codes = "source,target\n250,250.0\n250.00,250\n"
    refused(
        write_files(toy, edges_csv=codes + "7,8\n" * 5000 + "401.1,V58.6\n"), "whole_ids: false"
    )
    hopmill.run(write_files(toy, edges_csv=codes + "401.1,V58.6\n"))
    assert degrees(hopmill) == {"250": 2, "250.0": 1, "250.00": 1, "401.1": 1, "V58.6": 1}


UUIDS = [uuid.UUID(int=node * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128) for node in range(8)]
DIGESTS = [hashlib.sha1(bytes([node])).digest() for node in range(8)]
DAYS = [datetime.date(2026, 1, 1 + node) for node in range(8)]


@pytest.mark.parametrize(
    ("ids", "texts"),
    [
        (pa.array([each.bytes for each in UUIDS], pa.binary(16)).cast(pa.uuid()), UUIDS),
        (pa.array([each.bytes for each in UUIDS], pa.binary(16)), UUIDS),
        (pa.array([each.bytes for each in UUIDS]), UUIDS),
        (pa.array(DIGESTS), [each.hex() for each in DIGESTS]),
        (pa.array([b"a%d" % node for node in range(8)]), [f"a{node}" for node in range(8)]),
        (pa.array(map(decimal.Decimal, range(8)), pa.decimal128(38, 9)), range(8)),
        (pa.array(map(decimal.Decimal, range(5, 45, 5)), pa.decimal128(38, 0)), range(5, 45, 5)),
        (pa.array(range(2**63, 2**63 + 8), pa.uint64()), range(2**63, 2**63 + 8)),
        (pa.array(DAYS), DAYS),
        (pa.array([*"abcdefgh"]).dictionary_encode(), "abcdefgh"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_the_types_that_warehouses_give_ids(hopmill, toy, ids, texts):
    texts = list(map(str, texts))
    write_files(toy, labels_csv="id,label\n" + f"{texts[0]},a\n{texts[1]},b\n")
    pq.write_table(pa.table({"id": ids}), toy / "nodes.parquet")
    sources, targets = map(ids.take, np.transpose(PAIRS))
    pq.write_table(pa.table({"src": sources, "dst": targets}), toy / "edges.parquet")
    hopmill.run(toy)
    assert degrees(hopmill) == dict(zip(texts, DEGREES, strict=True))


@pytest.mark.parametrize(
    "files",
    [
        {"nodes_csv": ",label,x\nc,p,3.0\na,q,1\nb,p,2\n"},
        {"nodes_txt": '"label" "x"\n"c" "p" 3.0\n"a" "q" 1\n"b" "p" 2\n'},
        {"nodes_csv": "id,x\na,1\nb,2\nc,3\n", "labels_csv": ",label\nc,p\na,q\nb,p\n"},
        {"features_csv": ",x\nc,3.0\na,1\nb,2\n", "labels_csv": ",label\nb,p\nc,p\na,q\n"},
    ],
)
def test_an_index_with_no_name_may_hold_the_ids(hopmill, toy, files):
    hopmill.run(write_files(toy, edges_csv="source,target\na,b\n", **files))
    assert by_id(hopmill.bundle(), "hop_0")[0].to_dict() == {"a": 1, "b": 2, "c": 3}
    assert labels_by_id(hopmill.bundle()) == {"a": "q", "b": "p", "c": "p"}
    assert_inspection_gives_the_same(hopmill, toy)


def test_a_blank_line_never_shifts_the_nodes_after_it(hopmill, refused, toy):
    write_files(toy, edges_csv="source,target\n0,1\n", labels_csv="label\na\n\nb\na\nb\n")
    refused(toy, "labels.csv has blank lines")
    hopmill.run(write_files(toy, labels_csv='label\na\n""\nb\na\nb\n'))
    assert list(labels_by_id(hopmill.bundle()).values()) == ["a", None, "b", "a", "b"]


def test_a_bipartite_target_may_have_been_through_a_float(hopmill, toy):
    write_files(toy, edges_csv="a,b\n1,7\n2,7.0\n", dataset_yaml="edges: {bipartite: true}")
    hopmill.run(toy)
    assert degrees(hopmill) == {"1": 1, "2": 1, "target:7": 2}


def test_integer_ids_become_text_if_a_later_file_has_words(hopmill, toy):
    (write_files(toy, edges_csv="source,target\n7,007\n") / "nodes").mkdir()
    for part, ids in enumerate(([7], ["007"])):
        pq.write_table(pa.table({"id": ids}), toy / "nodes" / f"{part}.parquet")
    hopmill.run(toy)
    assert by_id(hopmill.bundle(), "degree")[0].to_dict() == {"7": 1, "007": 1}


@pytest.mark.parametrize("total", ["Total,780", "Total,2"])
def test_a_row_of_totals_below_the_edges_is_no_node(hopmill, toy, refused, total):
    rows = [f"{node},{(7 * node + 1) % 40}" for node in range(40)]
    write_files(toy, edges_csv="\n".join(["source,target", *rows, total]))
    refused(toy, "edges.csv, line 42", "totals")
    write_files(toy, edges_csv="\n".join(["source,target", total, *rows]))
    hopmill.run(toy, "--stage", "ingest")
