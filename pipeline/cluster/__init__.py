"""Runs the units on a `dask.distributed` cluster, over a shared file system.

The command plans each phase and leaves it with the scheduler. A worker fetches it once, loads what
its work shares, and is then told only which piece to do. No array or slab is ever sent.
"""
