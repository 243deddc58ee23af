"""A user's own tables: text, Parquet and .npy files, whose nodes have ids.

They are inferred, and then read. `source` finds the files and any dataset.yaml, and loads no heavy
library. `infer` completes that description from a sample, and makes every guess that is made.
`schema` is the result. `table` follows it to give a table's files as one sequence of rows, and
`cells`, `numbers`, `vectors`, `labels` and `splits` say what the cells mean.
"""
