"""Which form of the graph a stage works on. A build is one stage on one view."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class View:
    undirected: bool = False  # Every edge goes both ways, though `csr.direction` says otherwise.
    training: bool = False  # Only the training nodes and the edges between them, renumbered.

    def build_name(self, stage: str) -> str:
        """For folders and messages. Nothing ever takes it apart."""
        return "_".join([stage, *["undirected"] * self.undirected, *["train"] * self.training])


WHOLE, TRAINING = View(), View(training=True)
VIEWS = (WHOLE, TRAINING, View(undirected=True), View(undirected=True, training=True))
