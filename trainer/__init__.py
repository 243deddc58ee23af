"""Trains node classifiers on the bundles that `pipeline` writes."""

MAX_SEED = 2**32
