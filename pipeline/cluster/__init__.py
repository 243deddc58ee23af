"""Runs the units on a `dask.distributed` cluster, over a shared file system.

The command plans each phase and leaves it with the scheduler. A worker fetches it once, and is then
told only which piece to do. A chain's phases all go to one worker. No array or slab is ever sent.
"""
