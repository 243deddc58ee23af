"""Labels never become features, and their classes are taken as people mean them."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from pipeline.stages.ingest.classes import positive_by_name
from tests.support.tables import Tables, labels_by_id, manifest_of, write_files


@pytest.mark.parametrize(
    ("description", "other", "leak"),
    [
        ("labels: {files: answers.csv, label: is_fraud}", "answers", "is_fraud"),
        ("labels: answers.csv", "answers", "Is Fraud"),
        (
            "nodes: {files: answers.csv, label: is_fraud}\nfeatures: nodes.csv",
            "answers",
            "is_fraud",
        ),
        ("", "labels", "is_fraud"),
    ],
)
def test_a_column_named_as_the_label_is_no_feature(hopmill, tables, toy, description, other, leak):
    answers = tables.nodes[["id"]].assign(is_fraud=(tables.nodes.pop("label") == "cat") * 1)
    tables.nodes[leak] = answers.is_fraud
    answers.to_csv(tables.write(toy) / f"{other}.csv", index=False)
    report = hopmill.run(write_files(toy, dataset_yaml=description))
    assert manifest_of(hopmill.bundle())["feature_names"] == ["f0", "f1", "f2"]
    assert repr(leak) in report["stages"]["ingest"]["reading"]["left out"]


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ("fraud", "ok"),
        ("Fraudulent", "Legitimate"),
        ("spam", "ham"),
        ("fraud", "not_fraud"),
        ("illicit", "licit"),
        ("abnormal", "normal"),
        ("unsafe", "safe"),
        ("review", "OK"),
        ("bot", "member"),
        ("smoker", "non-smoker"),
        ("t", "f"),
        ("Yes", "No"),
    ],
)
def test_words_say_which_class_is_positive(positive, negative):
    assert positive_by_name([positive, negative], None) == 0
    assert positive_by_name([negative, positive], None) == 1


@pytest.mark.parametrize(
    "classes", [["cat", "dog"], ["F", "M"], ["fraud", "spam"], ["north", "un"]]
)
def test_other_words_do_not_say(classes):
    assert positive_by_name(classes, None) is None


@pytest.mark.parametrize("form", ["{:e}", "{:.2E}", "{:.18e}"])
def test_zeros_and_ones_with_an_exponent_are_numbers(hopmill, tables, toy, form):
    tables.nodes["label"] = (tables.nodes.label != "cat").astype(float).map(form.format)
    hopmill.run(tables.write(toy))
    assert manifest_of(hopmill.bundle())["classes"] == [0, 1]


def test_fraud_is_positive_though_it_is_the_commoner(hopmill, tables, toy):
    tables.nodes["label"] = ["ok"] * 5 + ["fraud"] * 35
    hopmill.run(tables.write(toy))
    assert manifest_of(hopmill.bundle())["classes"] == ["ok", "fraud"]


@pytest.mark.parametrize("held_out", ["cat", "dog"])
@pytest.mark.parametrize(("common", "rare"), [("cat", "dog"), ("dog", "cat")])
def test_only_training_labels_choose_the_rarer_class(hopmill, tables, toy, common, rare, held_out):
    tables.nodes["split"] = ["train"] * 10 + ["valid", "test"] * 15
    tables.nodes["label"] = [common] * 7 + [rare] * 3 + [held_out] * 30
    hopmill.run(tables.write(toy))
    assert manifest_of(hopmill.bundle())["classes"] == [common, rare]
    assert list(labels_by_id(hopmill.bundle()).values()) == list(tables.nodes.label)


def test_two_unicode_forms_of_a_name_are_one_class(hopmill, tables, toy):
    composed, apart = (unicodedata.normalize(form, "vérifié") for form in ("NFC", "NFD"))
    tables.nodes["label"] = [composed, apart, "x", "x"] * 10
    hopmill.run(write_files(tables.write(toy), dataset_yaml=f"positive: {apart}"))
    assert manifest_of(hopmill.bundle())["classes"] == ["x", composed]


@pytest.mark.parametrize("form", ["Account {}", "{}"])
def test_a_label_that_is_a_name_is_no_class(hopmill, refused, tables, toy, form):
    tables.nodes["modularity_class"] = tables.nodes.label
    tables.nodes["label"] = [form.format(row % 37) for row in range(40)]
    refused(tables.write(toy), "40 nodes have 37 different labels", "`label`")
    hopmill.run(write_files(toy, dataset_yaml="nodes: {label: modularity_class}"))
    assert manifest_of(hopmill.bundle())["classes"] == ["cat", "dog", "emu"]


def one_hot(tables, toy, suffix="csv"):
    labels = tables.nodes.pop("label")
    marks = pd.get_dummies(labels).assign(id=tables.nodes.id)
    getattr(marks[::-1], f"to_{suffix}")(tables.write(toy) / f"labels.{suffix}", index=False)
    return dict(
        zip(tables.nodes.id, labels.astype(object).where(labels.notna(), None), strict=True)
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_one_hot_columns_are_classes(hopmill, tables, toy, suffix):
    tables.nodes.loc[tables.nodes.split.isna(), "label"] = None
    expected = one_hot(tables, toy, suffix)
    hopmill.run(toy, settings={"neighbor2seq.label_hops": 1})
    assert manifest_of(hopmill.bundle())["task"] == "multiclass"
    assert labels_by_id(hopmill.bundle()) == expected
    hopmill.run(write_files(toy, dataset_yaml="task: multilabel"))
    assert manifest_of(hopmill.bundle())["task"] == "multilabel"


def test_a_row_of_zeros_in_a_split_is_ambiguous(hopmill, refused, tables, toy):
    tables.nodes["label"] = ["fraud", "fraud", "ok", None] * 10
    expected = one_hot(tables, toy)
    refused(toy, "labels.csv, line", "`task: multiclass`", "`task: multilabel`")
    hopmill.run(write_files(toy, dataset_yaml="task: multiclass"))
    assert manifest_of(hopmill.bundle())["classes"] == ["ok", "fraud"]
    assert labels_by_id(hopmill.bundle()) == expected


@pytest.mark.parametrize("layout", ["ogb", "arrays"])
def test_one_hot_labels_in_other_layouts(hopmill, small_graph, toy, layout):
    classes = small_graph.labels[:, 0].astype(int)
    small_graph.labels = np.eye(3)[classes]
    if layout == "ogb":
        small_graph.write_csv(toy)
    else:
        edges = pd.DataFrame(small_graph.edges, columns=["source", "target"])
        np.save(Tables(None, edges).write(toy) / "labels.npy", small_graph.labels)
    hopmill.run(toy, settings={"neighbor2seq.rows": "all"})
    assert list(labels_by_id(hopmill.bundle()).values()) == list(classes)
