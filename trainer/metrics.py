"""How each metric is ranked and written. It needs no torch, as `trainer runs` does not."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    """A share lies between 0 and 1, a fit is at most 1, and an error is in the label's units."""

    title: str
    kind: Literal["share", "fit", "error"] = "share"

    @property
    def is_of_numbers(self) -> bool:
        return self.kind != "share"

    @property
    def perfect(self) -> float:
        return 0.0 if self.kind == "error" else 1.0

    def merit(self, score: float) -> float:
        """A number that is higher for a better score."""
        return -score if self.kind == "error" else score

    def show(self, score: float) -> str:
        is_any_size = self.kind == "error" or abs(score) >= 1000
        return f"{score:,.6g}" if is_any_size else f"{score:.4f}"


METRICS = {
    "roc_auc": Metric("ROC-AUC"),
    "f1": Metric("F1"),
    "micro_f1": Metric("micro-F1"),
    "macro_f1": Metric("macro-F1"),
    "r2": Metric("R²", "fit"),
    "mae": Metric("MAE", "error"),
    "rmse": Metric("RMSE", "error"),
}


def metric_named(name: str) -> Metric:
    """One that is not in METRICS is a share, with its name as its title."""
    return METRICS.get(name) or Metric(name.replace("_", " "))
