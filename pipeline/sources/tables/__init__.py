"""A user's own tables: text, Parquet and .npy files, whose nodes have ids.

Their format is first inferred, and then they are read, with no further guesses.

1. `source` finds the files and any dataset.yaml. It imports no heavy library.
2. `infer` looks at a sample, and fills in what dataset.yaml leaves out. The result is a `schema`.
3. `table` follows the schema, and gives a table's files as one sequence of rows, in `pieces`.
4. `cells`, `numbers` and `labels` say what the cells mean.
"""
