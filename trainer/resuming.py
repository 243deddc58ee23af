"""Takes one seed's training to its end, saving enough on the way to go on after a stop."""

import math
import time
from pathlib import Path

from hopmill.progress import say
from hopmill.stopping import uninterrupted
from trainer.checkpoint import load_state, save_state
from trainer.devices import as_current, explaining_memory
from trainer.display import Display
from trainer.job import Job
from trainer.training import Training

SAVE_INTERVAL_S = 5.0
MID_EPOCH_SAVE_INTERVAL_S = 60.0


class OutOfTimeError(Exception):
    pass


def train(
    job: Job,
    seed: int,
    title: str,
    resume_path: Path | None,
    deadline: float = math.inf,
    advice: str = "",
) -> Training:
    """`deadline` is on the monotonic clock. As with Ctrl-C, the step that it is at is saved."""
    memory_advice = job.model_type.memory_advice(job.settings, job.device)
    with explaining_memory(job.device, memory_advice), as_current(job.device):
        training, saved = Training(job, seed), time.monotonic()
        if resume_path and resume_path.exists():
            training.load_state_dict(load_state(resume_path))
            say(f"{title}: resuming after epoch {len(training.history.epochs)}")

        def save_if_older(interval_s: float) -> None:
            nonlocal saved
            if resume_path and time.monotonic() - saved >= interval_s:
                with uninterrupted():
                    save_state(resume_path, training.state_dict())
                saved = time.monotonic()

        def after_step() -> None:
            if time.monotonic() >= deadline:
                raise OutOfTimeError
            save_if_older(MID_EPOCH_SAVE_INTERVAL_S)

        try:
            with Display(title, job.metric) as display:
                while training.epochs_left:
                    training.run_epoch(after_step, display.track)
                    display.show(training.history, training.epochs_left)
                    save_if_older(SAVE_INTERVAL_S)
        except (KeyboardInterrupt, OutOfTimeError):
            if resume_path:
                save_if_older(0)
                say(f"{title}: saved a checkpoint. {advice}".rstrip())
            raise
    return training
