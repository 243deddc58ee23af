"""Streams a graph through Zarr stores into bundles, inside a memory budget, resumably."""
