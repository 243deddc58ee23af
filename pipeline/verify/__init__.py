"""`pipeline verify`: `stored` checks every byte, and `hops` and `subgraphs` recompute some rows.

Those two use plain NumPy and Python, in float64, and share no kernel with the stages.
"""
