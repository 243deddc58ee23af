"""From a bundle's files to scaled batches. Nothing here knows a network or a task."""
