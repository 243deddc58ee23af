"""A user's own tables: text, Parquet and .npy files, whose nodes have ids.

`description` and `source` find the files, and load no heavy library. `table` joins a table's files
into one sequence of rows, which `text`, `parquet` and `matrix` read. `roles` says what each column
is for, and `numbers`, `labels` and `splits` what the cells mean.
"""
