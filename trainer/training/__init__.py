"""Learners, which fit a model to a bundle, and the models that --model can name."""
