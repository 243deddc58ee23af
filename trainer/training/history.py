"""What one seed's epochs scored, and when its training is to stop."""

from dataclasses import dataclass, field

# Its keys: train_loss, seconds and waiting_seconds, and those of `Learner.validate`.
Epoch = dict[str, float]


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0  # Counted from 0.
    remark: str = ""  # For the user, once the training has ended.

    @property
    def best(self) -> Epoch:
        return self.epochs[self.best_epoch]

    def add(self, epoch: Epoch) -> bool:
        """Returns whether it is now the best."""
        self.epochs.append(epoch)
        if is_best := _rank(epoch) >= _rank(self.best):
            self.best_epoch = len(self.epochs) - 1
        return is_best

    def epochs_left(self, most: int, patience: int) -> int:
        """How many more to run, if none of them validates better."""
        scores = [epoch["valid"] for epoch in self.epochs]
        # After a perfect score the loss alone could go on improving for ever.
        last_gain = scores.index(1.0) if 1.0 in scores else self.best_epoch
        return max(min(most, last_gain + 1 + patience) - len(scores), 0)


def _rank(epoch: Epoch) -> tuple[float, float]:
    # A small validation set often ties on the metric.
    return epoch["valid"], -epoch["valid_loss"]
