# The pipeline's stages, what each needs, and every setting's default. `pipeline settings` says what
# each setting does. `--config FILE` lays a file of the same shape over this one, and
# `--set KEY=VALUE` goes over that.

inductive: false

stages:
  ingest:
    needs: []
    settings:
      unknown_endpoints: error
      undirected_edges: false
      encode: false
      missing_features: error
      numbers_only: false
      category_features: 64
      text_features: 512
      edge_counts: false
      copy_features: false
      random_features: 32
      valid_share: 0.2
      test_share: 0.2
      seed: 0
      timed_rows: false
      as_of: latest
      score_now: false

  csr:
    needs: [ingest]
    settings:
      direction: undirected

  neighbor2seq:
    needs: [ingest, csr]
    settings:
      hops: 3
      operator: walk
      self_loops: true
      rows: split
      label_hops: 0
      label_folds: 5
      dtype: float32
      half_lives: auto

  partition:
    needs: [ingest, csr]
    settings:
      parts: auto
      method: auto
      seed: 0

  coarsen:
    needs: [ingest, csr, partition]
    settings:
      enabled: true

  ppr:
    needs: [ingest, csr, partition, coarsen]
    settings:
      top_k: 32
      alpha: 0.15
      epsilon: 1.0e-4
      rows: split

store:
  chunk_bytes: 16MiB
  keep_bytes: 256MB
  lost_seconds: 60
  check_disk: true
  check_files: true

# What differs for a user's own tables or Zarr group, and for a known dataset. The latter are the
# settings of the Neighbor2Seq and SEIGNN papers.
datasets:
  own-data:
    # A Zarr group keeps only `rows: all` of these.
    ingest: {encode: true, missing_features: flag, edge_counts: auto}
    neighbor2seq: {rows: all, operator: symmetric, label_hops: auto}
    ppr: {rows: all}
  timed-rows:                     # over own-data, where a row is a node at a time
    neighbor2seq: {hops: 2}
  ogbn-products:
    ingest: {undirected_edges: true}
    neighbor2seq: {hops: 7}
  flickr:
    inductive: true
    neighbor2seq: {hops: 10}
  reddit:
    inductive: true
    neighbor2seq: {hops: 3}
  reddit-graphsaint:
    inductive: true
    neighbor2seq: {hops: 3}
  yelp:
    inductive: true
    neighbor2seq: {hops: 2}
  ppi:
    inductive: true
    ingest: {undirected_edges: true}
