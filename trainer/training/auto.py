"""`auto` and `trees`: their settings, and the members that their ensembles have."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from hopmill.bundle import Manifest
from trainer.data.narrowed import Narrowed, Sight, features_in
from trainer.models.base import LayeredSettings
from trainer.models.baselines import Gamlp, Mlp, Sign
from trainer.models.neighbor2seq import Attn, AttnSettings, Conv, ConvSettings
from trainer.settings import SearchSpace
from trainer.training.ensemble import Candidate, Ensemble
from trainer.training.learner import Learner
from trainer.training.loop import NetworkType, TorchLearner
from trainer.training.simple import Constant, Propagation
from trainer.training.trees import Trees, TreeSettings

NETWORKS: dict[str, NetworkType] = {"sign": Sign, "conv": Conv, "attn": Attn, "gamlp": Gamlp}
# What the trees may take, as boosting.py counts it: beside a network, and alone.
TREE_WORK, LONE_TREE_WORK = 1e10, 1e11
# A member that reads less than the bundle has is there to compare with, or to fall back on.
LESSER_SHARE = 0.25
TRIFLE = 0.01
LESSER_ROWS = 1_500_000  # Over all of such a network's epochs.


class AutoSettings(TreeSettings, LayeredSettings, ConvSettings, AttnSettings):
    MEMORY_SETTINGS: ClassVar[tuple[str, ...]] = LayeredSettings.MEMORY_SETTINGS

    network: Literal["sign", "conv", "attn", "gamlp"] = Field(
        "sign",
        description="The neural network in the blend: `sign`, `conv`, `attn` or `gamlp`. "
        "Setting kernel_size selects `conv`, and setting positional selects `attn`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _network_of_its_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        owners = {"kernel_size": "conv", "positional": "attn"}
        return {"network": next((owners[key] for key in owners if key in given), "sign")} | given

    def search_space(self, manifest: Manifest) -> SearchSpace:
        space = super().search_space(manifest)
        del space["kernel_size"]
        space.pop("label_hops", None)  # Some of its members do without them already.
        return space


class TreeEnsemble(Ensemble):
    def candidates(self) -> Iterator[Candidate]:
        for sight in self.sights:
            yield self._candidate("trees", sight, partial(self._trees, LONE_TREE_WORK))
        yield Candidate("constant", Sight.NOTHING, TRIFLE, partial(Constant, self.settings, seed=0))

    def _candidate(self, kind: str, sight: Sight, make: Callable[[Narrowed], Learner]) -> Candidate:
        if sight == self.sights[0]:
            return Candidate(kind, sight, 1, make)
        lacks = {Sight.HOPS: "label hops", Sight.EDGES: "hops", Sight.OWN: "graph"}[sight]
        return Candidate(f"{kind} with no {lacks}", sight, LESSER_SHARE, make)

    def _trees(self, work: float, inputs: Narrowed) -> Learner:
        share = 1 if inputs.sight == self.sights[0] else LESSER_SHARE
        return Trees(self.settings, inputs, self.seed, share * work)


class Auto(TreeEnsemble):
    settings: AutoSettings

    def candidates(self) -> Iterator[Candidate]:
        for sight in self.sights:
            yield self._candidate("network", sight, self._network)
            yield self._candidate("trees", sight, partial(self._trees, TREE_WORK))
        if self.inputs.trained_on.is_timed and features_in(Sight.EDGES, self.inputs.trained_on):
            # A node's own past often says the most, and its many hops only blur that.
            yield self._candidate("network", Sight.EDGES, self._network)
            yield self._candidate("trees", Sight.EDGES, partial(self._trees, TREE_WORK))
        if Sight.LABELS in self.sights:
            make = partial(Propagation, self.settings, seed=0)
            yield Candidate("label propagation", Sight.LABELS, TRIFLE, make)
        yield Candidate("constant", Sight.NOTHING, TRIFLE, partial(Constant, self.settings, seed=0))

    def _network(self, inputs: Narrowed) -> Learner:
        network = Mlp if inputs.sight < Sight.HOPS else NETWORKS[self.settings.network]
        learner = TorchLearner(network, self.settings, inputs, self.seed)
        if inputs.sight != self.sights[0]:
            learner.most_rows = LESSER_ROWS
        return learner
