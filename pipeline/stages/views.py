"""Which form of the graph a stage works on. A build is one stage on one view."""

from dataclasses import dataclass


@dataclass(frozen=True)
class View:
    undirected: bool = False  # Every edge goes both ways, though `csr.direction` says otherwise.
    training: bool = False  # Only the training nodes and the edges between them, renumbered.

    def build_name(self, stage: str) -> str:
        """For folders and messages. Nothing ever takes it apart."""
        words = [stage, self.undirected and "undirected", self.training and "train"]
        return "_".join(word for word in words if word)


WHOLE, TRAINING = View(), View(training=True)
VIEWS = (WHOLE, TRAINING, View(undirected=True), View(undirected=True, training=True))
