"""Runs the units on a `dask.distributed` cluster, over a shared file system.

No task, array or slab is ever sent. A stage plans the same phases from the same receipts, so a
worker is told only which stage and which unit, and plans its way there itself. It then loads what
that phase's tasks share, and keeps it for as long as it is given units of the phase.
"""
