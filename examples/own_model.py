"""Runs the pipeline, and trains a GRU that reads each node's hops from the farthest inwards."""

import torch
from torch import nn

from pipeline.api import run
from trainer.api import HopDataset, fit


class HopReader(nn.Module):
    def __init__(self, width: int, classes: int, hidden: int = 64) -> None:
        super().__init__()
        self.gru = nn.GRU(width, hidden, batch_first=True)
        self.classifier = nn.Linear(hidden, classes)

    def forward(self, hops: torch.Tensor) -> torch.Tensor:  # (batch, hops + 1, width)
        states, _ = self.gru(hops.flip(1))
        return self.classifier(states.mean(dim=1))


report = run("synthetic:demo", "neighbor2seq", {"neighbor2seq.hops": 3}, memory="2GB")
bundle = report["bundles"]["hops"]
train, test = HopDataset(bundle, "train"), HopDataset(bundle, "test")
torch.manual_seed(0)

# Either let Hopmill train it, with early stopping on the validation split...
model = HopReader(train.shape[1], len(train.classes))
result = fit(model, bundle, learning_rate=0.01, epochs=10)
print(f"Hopmill's loop: test {result['metric']} {result['test']:.3f}")

# ...or write the loop yourself.
model = HopReader(train.shape[1], len(train.classes))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(5):
    for hops, labels in train.batches(256, seed=epoch):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(hops), labels).backward()
        optimizer.step()
with torch.no_grad():
    right = sum((model(hops).argmax(dim=1) == labels).sum() for hops, labels in test.batches(4096))
print(f"Your own loop: test accuracy {right / len(test):.3f}")
