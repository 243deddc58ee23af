"""Trains node classifiers on the bundles that `pipeline` writes."""
