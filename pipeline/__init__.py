"""Streams a graph through Zarr stores into bundles, inside a memory budget, resumably."""

from pipeline.processor import avoid_slow_sorting

avoid_slow_sorting()
