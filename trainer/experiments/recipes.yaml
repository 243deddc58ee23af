# The papers' settings. `datasets` are those that a recipe is the default for, `expects` are the
# pipeline's settings that the paper's inputs were made with, and `settings` are for all its models.

neighbor2seq-papers100M:
  datasets: [ogbn-papers100M]
  expects: {neighbor2seq.operator: walk, csr.direction: out, neighbor2seq.hops: 3, inductive: false}
  settings: {optimizer: adam, hidden: 512, dropout: 0.25}
  models:
    conv: {kernel_size: 5, batch_size: 12288, learning_rate: 5.0e-4, weight_decay: 5.0e-5}
    attn: {batch_size: 12288, learning_rate: 5.0e-4, weight_decay: 5.0e-6}

neighbor2seq-products:
  datasets: [ogbn-products]
  expects: {neighbor2seq.operator: walk, csr.direction: undirected, neighbor2seq.hops: 7, inductive: false}
  settings: {optimizer: adam, hidden: 512, dropout: 0.5}
  models:
    conv: {kernel_size: 7, batch_size: 64, learning_rate: 2.0e-5, weight_decay: 5.0e-5}
    attn: {batch_size: 3072, learning_rate: 1.0e-3, weight_decay: 5.0e-5}

neighbor2seq-reddit:
  datasets: [reddit, reddit-graphsaint]
  expects: {neighbor2seq.operator: walk, csr.direction: undirected, neighbor2seq.hops: 3, inductive: true}
  settings: {optimizer: adam, hidden: 256, dropout: 0.5}
  models:
    conv: {kernel_size: 5, batch_size: 32768, learning_rate: 8.0e-5, weight_decay: 0}
    attn: {batch_size: 32768, learning_rate: 2.0e-3, weight_decay: 0}

neighbor2seq-flickr:
  datasets: [flickr]
  expects: {neighbor2seq.operator: walk, csr.direction: undirected, neighbor2seq.hops: 10, inductive: true}
  settings: {optimizer: adam, hidden: 256, dropout: 0.5}
  models:
    conv: {kernel_size: 7, batch_size: 24576, learning_rate: 8.0e-4, weight_decay: 5.0e-5}
    attn: {batch_size: 256, learning_rate: 2.0e-3, weight_decay: 5.0e-5}

neighbor2seq-yelp:
  datasets: [yelp]
  expects: {neighbor2seq.operator: walk, csr.direction: undirected, neighbor2seq.hops: 2, inductive: true}
  settings: {optimizer: adam, hidden: 512, dropout: 0, threshold: 0.5}
  models:
    conv: {kernel_size: 3, batch_size: 8192, learning_rate: 5.0e-4, weight_decay: 0}
    attn: {batch_size: 8192, learning_rate: 5.0e-4, weight_decay: 0}

# Of SEIGNN's settings only the batch size is known by dataset. It takes every graph as undirected.
seignn-arxiv:
  datasets: [ogbn-arxiv]
  expects: {coarsen.enabled: true}
  models: {seignn: {batch_size: 10240}}

seignn-products:
  datasets: [ogbn-products]
  expects: {coarsen.enabled: true}
  models: {seignn: {batch_size: 16384}}

seignn-reddit:
  datasets: [reddit, reddit-graphsaint]
  expects: {coarsen.enabled: true}
  models: {seignn: {batch_size: 10240}}

seignn-flickr:
  datasets: [flickr]
  expects: {coarsen.enabled: true}
  models: {seignn: {batch_size: 8192}}

seignn-yelp:
  datasets: [yelp]
  expects: {coarsen.enabled: true}
  models: {seignn: {batch_size: 10240, threshold: 0.5}}

seignn-ppi:
  datasets: [ppi]
  expects: {coarsen.enabled: true}
  models: {seignn: {batch_size: 8192, threshold: 0.5}}
