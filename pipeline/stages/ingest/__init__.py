"""ingest: checks the raw graph and stores it as edges, features, labels and split.

`tables` first turns a user's own tables into a graph of numbered nodes, as other sources already
are. `writing` stores any such graph, and `training` hands it that of the training nodes.
"""
