"""A synthetic graph of accounts and devices, with every kind of column, and pandas's view of it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import yaml

from tests.support.tables import by_id, manifest_of

AS_GIVEN = {"ingest.encode": False}
WORDS = ["alpha", "beta", "gamma", "delta", "epsilon", "zeta"]


def description(suffix="csv"):
    accounts = f"accounts.{suffix}"
    return {
        "node_types": {
            "device": {},
            "account": {"files": accounts, "id": "no", "label": "is_fraud", "text": ["bio"]},
            "shop": {"files": f"shops.{suffix}"},
        },
        "relations": {
            "pays": {
                "files": f"payments.{suffix}",
                "source": "payer",
                "target": "payee",
                "between": ["account", "account"],
            },
            "buys": {"files": f"orders.{suffix}", "between": ["account", "shop"]},
            "uses": {
                "files": accounts,
                "source": "no",
                "target": "device",
                "between": ["account", "device"],
            },
        },
    }


@dataclass
class Bank:
    accounts: pd.DataFrame
    shops: pd.DataFrame
    payments: pd.DataFrame
    orders: pd.DataFrame
    keys: dict = field(default_factory=description)

    @classmethod
    def random(cls, seed=0, accounts=120, payments=400):
        """Accounts, shops and devices are all numbered from 0."""
        rng = np.random.default_rng(seed)

        def with_gaps(values):
            return pd.Series(values).mask(rng.random(len(values)) < 0.15)

        def some_accounts(count):
            return rng.integers(accounts, size=count)

        return cls(
            pd.DataFrame(
                {
                    "no": rng.permutation(accounts),
                    "is_fraud": np.arange(accounts) % 2,
                    "split": np.resize(["train", "train", "valid", "test", "train"], accounts),
                    "age": with_gaps(rng.integers(18, 90, accounts)),
                    "country": with_gaps(rng.choice(["FR", "DE", "US"], accounts)),
                    "bio": [" ".join(rng.choice(WORDS, 3)).title() for _ in range(accounts)],
                    "opened": pd.Timestamp("2020-01-01")
                    + pd.to_timedelta(rng.integers(900, size=accounts), "D"),
                    "device": with_gaps(rng.integers(30, size=accounts)),
                }
            ),
            pd.DataFrame({"id": range(12), "stars": rng.random(12).round(2)}),
            pd.DataFrame(
                {
                    "payment_id": range(payments),
                    "payer": some_accounts(payments),
                    "payee": some_accounts(payments),
                    "amount": rng.lognormal(3, 2, payments).round(2),
                    "fee": with_gaps(rng.normal(size=payments).round(3)),
                    "is_fraud": rng.integers(2, size=payments),
                }
            ),
            pd.DataFrame({"source": some_accounts(90), "target": rng.integers(12, size=90)}),
        )

    def write(self, folder, suffix="csv"):
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("accounts", "shops", "payments", "orders"):
            frame, path = getattr(self, name), folder / f"{name}.{suffix}"
            (frame.to_parquet if suffix == "parquet" else frame.to_csv)(path, index=False)
        text = yaml.safe_dump(self.keys, sort_keys=False).replace(".csv", f".{suffix}")
        (folder / "dataset.yaml").write_text(text)
        return folder

    @property
    def relations(self):
        """Each as a frame of source, target and values, with its two types."""
        pays = self.payments.rename(columns={"payer": "source", "payee": "target"})
        uses = self.accounts[["no", "device"]].dropna().astype(int)
        return {
            "pays": (pays[["source", "target", "amount", "fee"]], "account", "account"),
            "buys": (self.orders, "account", "shop"),
            "uses": (uses.set_axis(["source", "target"], axis=1), "account", "device"),
        }

    def without_held_out(self):
        """The training graph's tables."""
        accounts = self.accounts[self.accounts.split == "train"]
        payments = self.payments[self.payments[["payer", "payee"]].isin([*accounts.no]).all(axis=1)]
        return Bank(
            accounts, self.shops, payments, self.orders[self.orders.source.isin(accounts.no)]
        )


def statistics_of(relation, frame, direction, ids):
    """By pandas. NaN where a node has no value."""
    groups = frame.groupby("target" if direction == "in" else "source")
    found = {f"{relation}.{direction}.count": groups.size().reindex(ids, fill_value=0)}
    for column in frame.columns[2:]:
        for name in ("sum", "mean", "min", "max"):
            values = groups[column].agg(name).reindex(ids)
            values = values.fillna(0) if name == "sum" else values
            found[f"{relation}.{direction}.{column}.{name}"] = values
    return pd.DataFrame(found)


def features_of(bundle, hop=0):
    """By id, as text, and by name."""
    rows = by_id(bundle, f"hop_{hop}").set_axis(manifest_of(bundle)["feature_names"], axis=1)
    return rows.set_axis(rows.index.map(str)).sort_index()


def assert_statistics(bundle, expected):
    """A missing one must be its column's fill."""
    fills = {column["name"]: column["fill"] for column in manifest_of(bundle)["columns"]}
    expected = expected.fillna({name: fills[name] for name in expected})
    found = features_of(bundle).loc[expected.index.map(str), expected.columns]
    np.testing.assert_allclose(found, expected.astype(float), rtol=1e-6, atol=1e-9)
