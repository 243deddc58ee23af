"""Runs stages: budget, fingerprints, receipts, repair and Dask. It knows nothing of graphs."""
