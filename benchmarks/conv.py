"""`conv` with the papers100M recipe on a CPU, against the same network as the paper writes it.

python -m benchmarks.conv

Both are trained by the same loop, from the same first weights, so only the arithmetic differs.
"""

from statistics import median

from benchmarks.harness import PAPERS100M_RECIPE, conclude, papers_bundle, scratch
from benchmarks.plain_conv import PlainConv
from hopmill.bundle import Bundle
from trainer import api
from trainer.devices import choose_device, has_bfloat16
from trainer.experiments import recipes
from trainer.training.catalog import MODELS, Setup
from trainer.training.state import Control

ROWS = 63_000  # Four batches of training rows.
BRIEFLY = {"epochs": 8, "averaging": 0}
TARGETS = {"float32": 1.6, "bfloat16": 4}


def main() -> None:
    settings = recipes.named(PAPERS100M_RECIPE).settings_of("conv") | BRIEFLY
    with scratch(needed_gb=1) as root:
        bundle, histories = Bundle(papers_bundle(root, ROWS)), {}
        for precision in TARGETS if has_bfloat16() else ["float32"]:
            chosen = settings | {"precision": precision}
            setup = Setup(MODELS["conv"], chosen, bundle, choose_device("cpu"))
            histories[precision] = setup.train(0, Control(precision))[1].epochs
        plain = PlainConv(setup.model.new_learner(setup.settings, bundle.manifest, seed=0).network)
        of_loop = {k: v for k, v in settings.items() if k in api.UserSettings.model_fields}
        result = api.fit(plain, bundle.path, device="cpu", precision="float32", **of_loop)
        histories["plain"] = result["history"]

    seconds = {name: median(e["seconds"] for e in epochs) for name, epochs in histories.items()}
    valid = {name: 100 * epochs[-1]["valid"] for name, epochs in histories.items()}
    targets = {}
    for name in histories:
        ratio, rate = seconds["plain"] / seconds[name], len(setup.data.train_rows) / seconds[name]
        print(f"{name}: {rate:,.0f} rows/s, ratio {ratio:.2f}, valid accuracy {valid[name]:.1f}")
        if name in TARGETS:
            targets[f"{name} is at least {TARGETS[name]} times as fast"] = ratio >= TARGETS[name]
            targets[f"{name} validates within a point"] = abs(valid[name] - valid["plain"]) <= 1
    conclude(targets)


if __name__ == "__main__":
    main()
