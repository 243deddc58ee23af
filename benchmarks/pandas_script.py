"""The peer of rich_tables: the join, the encoding, the group-by and the hops, all in memory.

python -m benchmarks.pandas_script RAW OUT
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

# For each column: how many words get a feature of their own, and how many features the rest share.
WIDTHS = {"country": (24, 1), "postcode": (24, 8), "bio": (48, 16)}


def one_hot(words: pd.Series, is_train: np.ndarray, mark: str) -> tuple[list[str], np.ndarray]:
    """`words` has a row's number as the index of each of its words."""
    own, shared = WIDTHS[words.name]
    codes, distinct = pd.factorize(words)
    counts = np.bincount(codes[is_train[words.index]], minlength=len(distinct))
    frequent = np.argsort(-counts)[:own]
    places = own + np.arange(len(distinct)) % shared
    places[frequent] = np.arange(len(frequent))
    features = np.zeros((len(is_train), own + shared), np.float32)
    features[words.index, places[codes]] = 1
    names = [*distinct[frequent], *range(own + shared - len(frequent))]
    return [f"account.{words.name}{mark}{name}" for name in names], features


def main(raw: Path, out: Path) -> None:
    accounts, payments, logins = (
        pd.read_csv(raw / f"{name}.csv", engine="pyarrow")
        for name in ("accounts", "payments", "logins")
    )
    # One pass over all the ids is several times as quick as a merge, or as Index.get_indexer.
    ids = [accounts.id, payments.source, payments.target, logins.source]
    codes = pd.factorize(pd.concat(ids, ignore_index=True))[0].astype(np.int32)
    _, payers, payees, users = np.split(codes, np.cumsum([len(each) for each in ids[:-1]]))
    devices = len(accounts) + pd.factorize(logins.target)[0].astype(np.int32)
    amounts, nodes = payments.amount, int(devices.max()) + 1
    del ids, payments, logins

    is_train = (accounts.split == "train").to_numpy()
    columns = {
        "age": accounts.age.fillna(accounts.age[is_train].mean()),
        "age=(missing)": accounts.age.isna(),
        "type=account": np.ones(len(accounts)),
        "type=device": np.arange(nodes) >= len(accounts),
        "uses.out.count": np.arcsinh(np.bincount(users)),
        "uses.in.count": np.arcsinh(np.bincount(devices)),
    }
    for direction, ends in (("out", payers), ("in", payees)):
        totals = amounts.groupby(ends).agg(["size", "sum", "mean", "min", "max"])
        totals = np.arcsinh(totals.reindex(range(len(accounts)), fill_value=0))
        columns |= dict(totals.add_prefix(f"pays.{direction}.").items())
    encoded = [
        one_hot(accounts.country, is_train, "="),
        one_hot(accounts.postcode, is_train, "="),
        one_hot(accounts.bio.str.lower().str.split().explode(), is_train, ":"),
    ]
    names = [*columns, *(name for its_names, _ in encoded for name in its_names)]
    features, first = np.zeros((nodes, len(names)), np.float32), 0
    for part in (*(np.asarray(c)[:, None] for c in columns.values()), *(f for _, f in encoded)):
        features[: len(part), first : first + part.shape[1]] = part
        first += part.shape[1]
    del encoded

    weights = np.concatenate([amounts, np.ones(len(users))], dtype=np.float32)
    ends = np.concatenate([payers, users]), np.concatenate([payees, devices])
    matrix = sparse.csr_array((weights, ends), shape=(nodes, nodes))
    matrix = matrix + matrix.T
    matrix += sparse.diags_array(1 - matrix.diagonal())

    out.mkdir()
    (out / "names.json").write_text(json.dumps(names))
    wanted = np.flatnonzero(accounts.split.notna())
    for hop in range(4):
        features = matrix @ features if hop else features
        np.save(out / f"hop_{hop}.npy", features[wanted])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
