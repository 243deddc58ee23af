# The pipeline's stages, what each needs, and every setting's default.
# `--config FILE` lays a file of the same shape over this one, and `--set KEY=VALUE` goes over that.

stages:
  ingest:
    needs: []
    settings:
      unknown_endpoints: error  # or drop: leave such edges out, and count them
      undirected_edges: false   # true: each stored edge stands for both directions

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

# What differs for a known dataset.
datasets:
  ogbn-products:
    ingest:
      undirected_edges: true
    neighbor2seq:
      hops: 7
