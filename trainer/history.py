"""What one seed's epochs scored, and when its training is to stop."""

from dataclasses import dataclass, field

from torch import Tensor

Epoch = dict[str, float]


def rank(epoch: Epoch) -> tuple[float, float]:
    # A small validation set often ties on the metric.
    return epoch["valid"], -epoch["valid_loss"]


@dataclass
class History:
    """One entry an epoch, and the weights of the epoch that validated best."""

    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best(self) -> Epoch:
        return self.epochs[self.best_epoch]

    def add(self, epoch: Epoch, weights: dict[str, Tensor]) -> None:
        self.epochs.append(epoch)
        if rank(epoch) >= rank(self.best):
            self.best_epoch = len(self.epochs) - 1
            self.best_weights = {
                name: value.to("cpu", copy=True) for name, value in weights.items()
            }

    def epochs_left(self, most: int, patience: int) -> int:
        """Unless one of them validates better."""
        scores = [epoch["valid"] for epoch in self.epochs]
        # After a perfect score the loss alone could go on improving for ever.
        last_gain = scores.index(1.0) if 1.0 in scores else self.best_epoch
        return max(min(most, last_gain + 1 + patience) - len(scores), 0)
