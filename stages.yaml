# The pipeline's stages, what each needs, and every setting's default.
# `--config FILE` lays a file of the same shape over this one, and `--set KEY=VALUE` goes over that.

inductive: false                # true: training nodes see only one another, in every stage

stages:
  ingest:
    needs: []
    settings:
      unknown_endpoints: error  # or drop: leave such edges out, and count them
      undirected_edges: false   # true: each stored edge stands for both directions
      encode: false             # true: rank or rescale the columns that need it
      missing_features: error   # or mean, over the training nodes; or a number
      edge_counts: false        # true: add each node's counts of incoming and outgoing rows
      random_features: 32       # how many, when the data has none
      valid_share: 0.2          # of the nodes, when the data has no split
      test_share: 0.2
      seed: 0                   # of those random features and that split

  csr:
    needs: [ingest]
    settings:
      direction: undirected     # or in: a node gathers from its edges' sources; or out

  neighbor2seq:
    needs: [ingest, csr]
    settings:
      hops: 3
      operator: walk            # or symmetric, or mean
      self_loops: true
      rows: split               # the train, valid and test nodes; or all
      label_hops: 0             # also take the training labels through so many hops
      label_folds: 5            # a training node gets the labels of the folds that it is not in
      dtype: float32            # or float16, which halves the bundle

  partition:
    needs: [ingest, csr]
    settings:
      parts: auto               # 100, and fewer on a tiny graph; or a number
      method: auto              # by the graph's size; or metis, or multilevel
      seed: 0

  coarsen:
    needs: [ingest, csr, partition]
    settings:
      enabled: true             # false: no coarse nodes

  ppr:
    needs: [ingest, csr, partition, coarsen]
    settings:
      top_k: 32
      alpha: 0.15
      epsilon: 1.0e-4
      rows: split               # the train, valid and test nodes; or all

store:
  chunk_bytes: 16MiB            # the size that sets units and chunks; large graphs raise it
  keep_bytes: 256MB             # used data that a later run might reuse is kept up to this size
  check_disk: true              # false: run even if the plan says that the disk is too small
  check_files: true             # false: ingest what is left, even if raw files have vanished

# What differs for a user's own tables or Zarr group, and for a known dataset. The latter are the
# settings of the Neighbor2Seq and SEIGNN papers.
datasets:
  own-data:
    ingest: {encode: true}      # a Zarr group turns it off again
    neighbor2seq: {rows: all}
    ppr: {rows: all}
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
