"""Random logs of events, and their timed rows by a plain enumeration of walks."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import yaml

from tests.support.tables import manifest_of

BETWEEN = {"pays": ("user", "user"), "buys": ("user", "shop"), "knows": ("user", "user")}
COUNTS = {"user": 8, "shop": 3}
DAYS = {"d": 1, "h": 1 / 24, "min": 1 / 1440, "s": 1 / 86400, None: 1}
START = pd.Timestamp("2024-01-01")


@dataclass(frozen=True)
class Log:
    """Times are whole numbers of days. `knows` has none."""

    relations: dict[str, pd.DataFrame]
    labels: pd.DataFrame | None
    users: pd.DataFrame | None = None
    is_weighted: bool = False

    @classmethod
    def random(cls, seed, names=("pays", "buys"), edges=30, times=20, rows=14, **keywords):
        rng = np.random.default_rng(seed)

        def ids(kind, count):
            return [f"{kind}{number}" for number in rng.integers(COUNTS[kind], size=count)]

        relations = {}
        for name in names:
            count = 6 if name == "knows" else edges
            frame = pd.DataFrame({"source": ids("user", count)})
            frame["target"] = ids(BETWEEN[name][1], count)
            if name != "knows":
                frame["time"] = rng.integers(times, size=count)
                frame["amount"] = rng.lognormal(2, 2, count).round(2)
            if name == "buys":
                frame["stars"] = np.where(rng.random(count) < 0.3, np.nan, rng.normal(size=count))
            relations[name] = pd.concat([frame, frame[:3]], ignore_index=True)
        labels = pd.DataFrame({"id": ids("user", rows), "time": rng.integers(times + 3, size=rows)})
        labels = labels.drop_duplicates().reset_index(drop=True)
        labels["label"] = np.arange(len(labels)) % 2
        return cls(relations, labels, **keywords)

    def with_users(self):
        count = COUNTS["user"]
        ages = np.random.default_rng(0).integers(18, 90, count)
        return replace(
            self, users=pd.DataFrame({"id": [f"user{n}" for n in range(count)], "age": ages})
        )

    def changed(self, change):
        """With `change` applied to each relation that has times."""
        relations = {n: change(f) if "time" in f else f for n, f in self.relations.items()}
        return replace(self, relations=relations)

    def shuffled(self):
        def mix(frame):
            return None if frame is None else frame.sample(frac=1, random_state=1)

        relations = {name: mix(frame) for name, frame in self.relations.items()}
        return Log(relations, mix(self.labels), mix(self.users), self.is_weighted)

    def write(self, folder, written=lambda days: START + pd.to_timedelta(days, "D"), **keys):
        """`written` gives the column of times. `keys` go into dataset.yaml."""
        folder.mkdir(parents=True, exist_ok=True)

        def save(name, frame):
            timed = {"time": written(frame["time"])} if "time" in frame else {}
            frame.assign(**timed).to_csv(folder / f"{name}.csv", index=False)
            return {"files": f"{name}.csv", **dict.fromkeys(timed, "time")}

        types = {kind: {} for name in self.relations for kind in BETWEEN[name]}
        description = {"node_types": types, "relations": {}, "labels": "none"}
        for name, frame in self.relations.items():
            weight = {"weight": "amount"} if self.is_weighted and "amount" in frame else {}
            between = {"between": list(BETWEEN[name])}
            description["relations"][name] = save(name, frame) | between | weight
        if self.users is not None:
            types["user"] = save("users", self.users)
        if self.labels is not None:
            description["labels"] = save("labels", self.labels) | {"node_type": "user"}
        (folder / "dataset.yaml").write_text(yaml.safe_dump(description | keys, sort_keys=False))
        return folder


def rows_of(bundle):
    """Its ids, with the times as the log has them."""
    rows = pd.read_parquet(bundle / "ids.parquet")
    if rows["time"].dtype.kind == "M":
        rows["time"] = (rows["time"].dt.tz_localize(None) - START) / pd.Timedelta(days=1)
    return rows


def swept(bundle):
    """The arrays that the edges decide."""
    files = [*bundle.glob("hop_*.npy"), bundle / "degree.npy"]
    return {path.name: np.load(path) for path in sorted(files)}


class Walks:
    """Of the bundle it takes only the features' names, masks, fills and curves."""

    def __init__(self, log, bundle):
        self._log, manifest = log, manifest_of(bundle)
        self._columns, self._steps = manifest["columns"], {}
        self._half_lives = np.array(
            [*(_half_life(each["mask"] or each["name"]) for each in self._columns), math.inf]
        )
        direction = manifest["settings"]["csr.direction"]
        self._edges = {n: f.to_dict("records") for n, f in log.relations.items()}
        for edge in (edge for edges in self._edges.values() for edge in edges):
            ends = edge["source"], edge["target"]
            weight = edge.get("amount", 1) if log.is_weighted else 1
            for node, other in {"out": [ends], "in": [ends[::-1]]}.get(
                direction, [ends, ends[::-1]]
            ):
                if node != other:
                    step = other, edge.get("time", -math.inf), weight
                    self._steps.setdefault(node, []).append(step)
        self._features = cache(self._features)

    def walks(self, node, time, length):
        """Each as its last node and time, its weight, and the time over which it decays."""
        if not length:
            yield node, time, 1.0, 0.0
            return
        for other, then, weight in self._steps.get(node, ()):
            if then < time or then == -math.inf:
                gap = 0 if then == -math.inf else time - then
                for last, first_time, its_weight, age in self.walks(other, then, length - 1):
                    yield last, first_time, weight * its_weight, gap + age

    def hop(self, node, time, length):
        """The features and last the mass; and the sums of their terms' sizes."""
        terms = [np.zeros(len(self._half_lives))]
        for last, then, weight, age in self.walks(node, time, length):
            # An edge with no time carries only what does not decay.
            is_carried = np.isinf(self._half_lives) | (then > -math.inf)
            decays = is_carried * 0.5 ** (age / self._half_lives)
            terms.append(weight * decays * self._features(last, then))
        return np.sum(terms, axis=0), np.abs(terms).sum(axis=0)

    def _features(self, node, time):
        values = []
        for column in self._columns:
            kind = re.match(r"type=([a-z]+)", column["mask"] or column["name"])[1]
            if not node.startswith(kind) or not column["mask"]:
                values.append(float(node.startswith(kind)))
                continue
            value = self._value(column["name"], node, time)
            value = column["fill"] if value is None else value
            if curve := column["curve"]:
                centre, one = curve["given"]
                value = math.asinh((value - centre) / (one - centre))
            values.append(value)
        return np.array([*values, 1.0])

    def _value(self, name, node, time):
        if name in ("age", "user.age"):
            return self._log.users.set_index("id")["age"][node]
        half_life = _half_life(name)
        relation, direction, *words = re.sub(r"\.\d[\d.]*[a-z]*$", "", name).split(".")
        end = "source" if direction == "out" else "target"
        edges = [e for e in self._edges[relation] if e[end] == node]
        if relation == "knows":
            return len(edges)
        edges = [edge for edge in edges if edge["time"] < time]
        if words == ["count"]:
            return sum(0.5 ** ((time - edge["time"]) / half_life) for edge in edges)
        if words == ["age"]:
            return min((time - edge["time"] for edge in edges), default=None)
        known = [(e["time"], e[words[0]]) for e in edges if not math.isnan(e[words[0]])]
        if not known:
            return 0 if words[1] == "sum" else None
        times, values = np.array(known).T
        return {
            "sum": values.sum(),
            "min": values.min(),
            "max": values.max(),
            "last": values[times == times.max()].mean(),
            "mean": np.average(values, weights=0.5 ** ((times.max() - times) / half_life)),
        }[words[1]]


def _half_life(name):
    match = re.search(r"\.(\d[\d.]*)([a-z]+)?$", name)
    return float(match[1]) * DAYS[match[2]] if match else math.inf


def assert_matches_the_walks(log, bundle):
    walks, arrays = Walks(log, bundle), swept(bundle)
    for row, (node, time) in enumerate(rows_of(bundle).itertuples(index=False)):
        assert arrays["degree.npy"][row] == len(list(walks.walks(node, time, 1)))
        for hop, mass in enumerate(arrays["hop_mass.npy"][row]):
            expected, sizes = walks.hop(node, time, hop)
            errors = abs(np.append(arrays[f"hop_{hop}.npy"][row], mass) - expected)
            assert (errors <= 1e-6 * sizes + 1e-12).all(), (node, time, hop, errors.argmax())
