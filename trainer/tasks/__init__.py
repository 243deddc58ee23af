"""The kinds of label. Everything that differs between them is a method of a `Task`."""

from hopmill.bundle import Manifest
from trainer.tasks.base import Task
from trainer.tasks.classification import Binary, Multiclass, Multilabel
from trainer.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    "multiclass": Multiclass,
    "binary": Binary,
    "multilabel": Multilabel,
    "regression": Regression,
}


def task_of(manifest: Manifest) -> Task:
    return TASKS[manifest.task](manifest)
