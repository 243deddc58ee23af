"""What `fit` and `tune` say of their time. The clock is a fake one throughout."""

import re
import time
from types import SimpleNamespace

import pytest

from hopmill.progress import progress
from tests.support.commands import Hopmill
from tests.support.planted import BRIEF, planted, prepare
from tests.test_resume import failing_after
from trainer.training.boosting import Boosting
from trainer.training.forecast import Forecast, Pace, Part, Span
from trainer.training.loop import Loop

SEED = Part("training")
UNITS = {"s": 1, "min": 60, "h": 3600}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr("hopmill.progress._last_said", 0.0)
    return clock


def pace_of(clock, epochs, steps=10, **keywords):
    """So many steps into an epoch of 100, of a second each."""
    pace = Pace(100, **keywords)
    pace.begin_epoch(Span(*epochs))
    for _ in range(steps):
        clock.now += 1
        pace.advance(pace.training, 1)
    return pace


def test_the_first_seconds_of_an_epoch_give_a_range_that_warming_up_does_not_skew(clock):
    forecast = Forecast()
    clock.now += 60
    with forecast.following(pace := pace_of(clock, (4, 50), steps=1)):
        assert forecast.describe() == "1:01 so far"
        clock.now += 2
        pace.advance(pace.training, 2)
        assert forecast.left() == pytest.approx((397, 4997))
        assert forecast.describe() == "1:03 so far, about 7 min to 83 min to go"


def test_a_later_seed_is_guessed_from_this_one_until_one_has_ended(clock):
    forecast = Forecast()
    with forecast.part(SEED, [SEED, SEED]), forecast.following(pace_of(clock, (1, 5))):
        assert forecast.left() == pytest.approx((90 + 2 * 100, 490 + 2 * 500))
        clock.now = 200
    with forecast.part(SEED, [SEED]):
        assert forecast.left() == pytest.approx((400, 400))
        with forecast.following(pace_of(clock, (1, 5))):
            assert forecast.left() == pytest.approx((90 + 200, 490 + 200))


def test_members_are_guessed_by_their_shares_and_then_known_by_their_names(clock):
    forecast, network, trees = Forecast(), Part("network"), Part("trees", 0.25)
    with forecast.part(SEED, [SEED]):
        with forecast.part(network, [trees]), forecast.following(pace_of(clock, (1, 1))):
            assert forecast.left().most == pytest.approx(90 + 25 + 125)
            clock.now = 100
        with forecast.part(trees, []):
            clock.now += 7
    with (
        forecast.part(SEED, []),
        forecast.part(network, [trees]),
        forecast.following(pace_of(clock, (1, 1))),
    ):
        assert forecast.left().most == pytest.approx(90 + 7)


def test_a_quick_member_does_not_hide_that_the_next_may_be_slow(clock):
    forecast = Forecast()
    forecast.remember(Part("network"), 100)
    forecast.remember(Part("trees"), 10)
    with forecast.part(Part("propagation"), [Part("another network")]):
        assert forecast.left() == pytest.approx((55 + 55, 55 + 100))


def test_scoring_follows_a_bounded_time_at_the_pace_of_validation(clock):
    forecast = Forecast(finish_by=300, scored_rows=600)
    with forecast.following(pace := pace_of(clock, (1, 50), valid_rows=30)):
        assert forecast.left() == pytest.approx((100 + 200, 290 + 200))
        clock.now += 3
        pace.advance(pace.validation, 30)
    assert forecast.left() == pytest.approx((60, 60))
    forecast.begin_scoring()
    clock.now += 15
    assert forecast.describe() == "0:28 so far, about 45 s to go"
    clock.now += 3600
    assert forecast.describe() == "1:00:28 so far"


def test_scoring_of_an_unknown_pace_is_said_to_be_left_out(clock):
    forecast = Forecast(scored_rows=600)
    with forecast.following(pace_of(clock, (1, 1))):
        assert forecast.describe() == "0:10 so far, about 90 s to go before scoring"


def test_a_resumed_seed_counts_whole_towards_the_next(clock):
    forecast = Forecast()
    with forecast.part(SEED, [SEED]):
        forecast.resume(400)
        with forecast.following(pace_of(clock, (1, 1))):
            assert forecast.left().most == pytest.approx(90 + 500)
            assert forecast.describe().startswith("0:10 so far")


def test_other_progress_shows_it_for_as_long_as_the_command_runs(clock, capsys):
    def predict():
        with progress("predicting", 4, "rows") as advance:
            clock.now += 40
            advance(2)

    with Forecast().shown():
        predict()
        clock.now += 30
    predict()
    line = "predicting: 2/4 rows, 0.1/s, 40 s left"
    assert capsys.readouterr().err.splitlines() == [f"{line}; 0:40 so far", "Took 1:10.", line]


@pytest.fixture(scope="module")
def toy_root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    prepare(hopmill := Hopmill(folder / "root", is_plain=False), folder / "toy", planted())
    return hopmill


@pytest.fixture
def said(toy_root, clock, monkeypatch):
    """A command's messages, where a step or a round takes a second and nothing else any time."""

    def slowed(function):
        def call(*arguments, **keywords):
            clock.now += 1
            return function(*arguments, **keywords)

        return call

    monkeypatch.setattr(Loop, "_step", slowed(Loop._step))
    monkeypatch.setattr(Boosting, "_derivatives", slowed(Boosting._derivatives))

    def run(command, *options, status=0, **settings):
        words = [f"--set={key}={value}" for key, value in settings.items()]
        arguments = (command, "--dataset", "toy", *options, *words)
        return toy_root.invoke("trainer", *arguments, status=status).stderr

    return run


def ends_foreseen(messages):
    """By each line with a forecast: the earliest and the latest end, in seconds."""
    pattern = r"(\d+):(\d\d) so far, about (?:(\d+) (s|min) to )?(\d+) (s|min) to go"
    for minutes, seconds, least, least_unit, most, unit in re.findall(pattern, messages):
        now, left = 60 * int(minutes) + int(seconds), int(most) * UNITS[unit]
        yield now + (int(least) * UNITS[least_unit] if least else left), now + left


NETWORK = {"epochs": 3, "hidden": 8, "batch_size": 16}


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (("fit", "--model", "sign", "--seeds", 2), NETWORK),
        (("fit", "--model", "sign", "--minutes", 1), NETWORK | {"epochs": 99, "patience": 99}),
        (("tune", "--model", "sign", "--trials", 3), NETWORK),
        (("tune", "--model", "sign", "--minutes", 1), NETWORK),
    ],
)
def test_every_forecast_of_a_steady_command_is_near_its_end(said, clock, options, settings):
    ends = [*ends_foreseen(messages := said(*options, **settings))]
    assert len(ends) > 3
    assert [end for both in ends[1:] for end in both] == pytest.approx(
        [clock.now] * 2 * len(ends[1:]), rel=0.25
    )
    assert len(re.findall(r"about \d\S* s an epoch, for \d+ more; 0:05 so far", messages)) == 1
    assert messages.splitlines()[-1].startswith("Took ")


def test_early_stopping_makes_it_a_range_that_holds_the_end(said, clock):
    messages = said("fit", "--model", "sign", **NETWORK | {"epochs": 40, "patience": 1})
    assert "for 2 to 40 more, depending on early stopping" in messages
    least, most = next(ends_foreseen(messages))
    assert least < clock.now < most


def test_every_member_and_the_refit_have_one(said):
    messages = said("fit", "--refit", **BRIEF | NETWORK | {"rounds": 15})
    for title in ("network", "trees", "trees with no graph", "refit, network"):
        assert re.search(rf"^seed 0, {title}, epoch .* so far, about .* to go", messages, re.M)


def test_a_resumed_run_foresees_only_what_is_left(said, clock, tmp_path, monkeypatch):
    options = ("fit", "--model", "sign", "--seeds", 2, "--out", tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", failing_after(1, Loop._validate, KeyboardInterrupt()))
        said(*options, status=1, **NETWORK)
    clock.now = 0.0
    _, most = next(ends_foreseen(said(*options, **NETWORK)))
    assert most == pytest.approx(clock.now, rel=0.3)


def test_a_fit_of_a_few_seconds_says_only_how_long_it_took(said):
    messages = said("fit", "--model", "sign", epochs=4, hidden=8, batch_size=4096)
    assert "so far" not in messages
    assert messages.endswith("\nTook 4.0 s.\n")
