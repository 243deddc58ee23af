"""Attributes that change what a Zarr array's numbers mean."""

import base64
import struct

import numpy as np
import pytest
import zarr

from pipeline.sources import zarr_group
from pipeline.sources.folders import LocalFolder
from tests.support.commands import ran
from tests.support.layouts import write_zarr
from tests.support.oracle import assert_bundle_matches

NAN = np.nan
XARRAY_2 = {"zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": ["node"]}}
AS_BYTES = base64.b64encode(struct.pack("<d", -99)).decode()


@pytest.mark.parametrize(
    ("dtype", "options", "meant"),
    [
        ("i2", {"attributes": {"scale_factor": 0.5, "add_offset": 10}}, [-39.5, 10, 12]),
        ("i2", {"attributes": {"_FillValue": -99, "scale_factor": [2]}}, [NAN, 0, 8]),
        ("f4", {"attributes": {"_FillValue": AS_BYTES}}, [NAN, 0, 4]),
        ("f4", {"attributes": {"_FillValue": "NaN"}}, [-99, 0, 4]),
        ("f8", {"attributes": {"missing_value": [-99, 4]}, "zarr_format": 2}, [NAN, 0, NAN]),
        ("i2", {"attributes": {"valid_range": [0, 3]}}, [NAN, 0, NAN]),
        ("i2", {"attributes": {"valid_min": 1}}, [NAN, NAN, 4]),
        ("i1", {"attributes": {"_Unsigned": "true"}}, [157, 0, 4]),
        ("i2", XARRAY_2 | {"fill_value": -99}, [NAN, 0, 4]),
        ("i2", XARRAY_2 | {"fill_value": 0}, [-99, 0, 4]),
        ("i2", {"fill_value": -99}, [-99, 0, 4]),
    ],
)
def test_each_attribute_is_honoured(tmp_path, dtype, options, meant):
    zarr.create_array(tmp_path, data=np.array([-99, 0, 4], dtype), **options)
    table = zarr_group.ZarrTable("it", dict(LocalFolder(tmp_path).walk()), transposed=False)
    np.testing.assert_array_equal(table.read(0, 3)[:, 0], meant)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"scale_factor": [1, 2, 3]}, "scale_factor must be one number"),
        ({"add_offset": "ten"}, "add_offset must be one number"),
        ({"_FillValue": -99}, "ingest.missing_features"),
    ],
)
def test_what_cannot_be_honoured_is_refused(refused, small_graph, toy, attributes, cause):
    small_graph.features[5, 1] = -99
    refused(write_zarr(small_graph, toy, attributes=attributes), cause)


def test_packed_features_are_read_in_place_and_an_earlier_misreading_is_redone(
    hopmill, small_graph, toy, monkeypatch
):
    small_graph.features = (100 * small_graph.features).astype(np.int16)
    write_zarr(small_graph, toy, chunks=(16, 3), attributes={"scale_factor": 0.25, "add_offset": 3})
    with monkeypatch.context() as patch:  # As version 0.1 read it.
        patch.setattr(zarr_group, "_read_packing", lambda _: zarr_group.Packing())
        hopmill.run(toy, "--stage", "ingest")
    report = hopmill.run(toy, settings={"store.keep_bytes": 0})
    assert "ingest" in ran(report)
    assert report["stages"]["ingest"]["in_place"]
    small_graph.features = small_graph.features / 4 + 3
    assert_bundle_matches(hopmill.bundle(), small_graph, rows="all")
