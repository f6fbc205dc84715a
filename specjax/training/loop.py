"""The loop over steps: evaluation, checkpoints, signals and non-finite losses."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from specjax.report import progress_bar, say
from specjax.training.checkpoints import Checkpoints
from specjax.training.config import TrainConfig
from specjax.training.metrics import means
from specjax.training.metrics_log import MetricsLog, open_metrics
from specjax.training.packing import Corpus
from specjax.training.run_folder import RunFolder
from specjax.training.trainer import Trainer


class Loop:
    """Takes a trainer from the newest checkpoint, if any, to `config.steps` updates.

    The data and the anchors of a step depend only on the seed and the step's number. So a
    checkpoint's number is also its data position and its random state.
    """

    def __init__(
        self,
        config: TrainConfig,
        folder: RunFolder,
        trainer: Trainer,
        corpus: Corpus,
        schedule: optax.Schedule,
    ) -> None:
        self._config, self._trainer, self._corpus = config, trainer, corpus
        self._batch_size, self._schedule = trainer.batch_size, jax.jit(schedule)
        self._folder, self._checkpoints = folder, Checkpoints(folder.path)
        self._start = self._checkpoints.step or 0
        self._evaluation_packs = corpus.evaluation_packs()
        self._split = "held_out" if corpus.held_out else "train_sample"
        self._evaluated: dict[str, float] = {}

    def run(self) -> dict[str, float]:
        """Trains, and returns the last evaluation's metrics."""
        steps = self._config.steps
        with (
            _deferred_signals() as received,
            closing(self._checkpoints),
            open_metrics(self._folder, self._start) as log,
        ):
            self._resume()
            with progress_bar("Training", steps, self._start) as advance:
                for step in range(self._start, steps):
                    advance(step + 1, self._describe(self._take_step(step, log, received)))
            if self._start == steps:
                return self._evaluate(steps)
            self._save(steps, log)
            return self._evaluated

    def _save(self, step: int, log: MetricsLog) -> None:
        log.sync()  # A resumed run does not write these steps' lines again.
        self._checkpoints.save(step, self._trainer.state)

    def _resume(self) -> None:
        if self._start:
            self._trainer.state = self._checkpoints.restore(self._trainer.state)
            say(f"Resuming from step {self._start}.")

    def _take_step(self, step: int, log: MetricsLog, received: list[int]) -> dict[str, float]:
        """One update. The state before it is saved only once its loss has proved finite."""
        config, began = self._config, time.perf_counter()
        positions = range(step * self._batch_size, (step + 1) * self._batch_size)
        packs = [self._corpus.pack_at(position) for position in positions]
        values = means(self._trainer.accumulate(packs, np.random.default_rng([config.seed, step])))
        self._check_finite(step, values)
        stop = _agreed(received)
        if step > self._start and (stop or step % config.save_every == 0):
            self._save(step, log)
        if stop:
            say(f"Stopping at step {step}. The same command resumes.")
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + stop)
        values["gradient_norm"] = self._trainer.update()
        self._check_finite(step, values)
        tokens = sum(map(self._corpus.count_tokens, packs))
        values["tokens_per_second"] = tokens / (time.perf_counter() - began)
        values["learning_rate"] = float(self._schedule(step))
        log.write(step + 1, "train", values)
        if (step + 1) % config.eval_every == 0 or step + 1 == config.steps:
            self._evaluated = self._evaluate(step + 1)
            log.write(step + 1, self._split, self._evaluated)
        return values

    def _evaluate(self, step: int) -> dict[str, float]:
        rng = np.random.default_rng(self._config.seed)
        values = means(self._trainer.evaluate(self._evaluation_packs, rng))
        self._check_finite(step, values)
        return values

    def _check_finite(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                saved = self._checkpoints.step
                kept = f"The checkpoint of step {saved} is kept" if saved else "Nothing was saved"
                raise FloatingPointError(
                    f"the {name.replace('_', ' ')} is not finite ({value}) after {step} steps. "
                    f"{kept}. Try a lower optimizer.learning_rate."
                )

    def _describe(self, values: Mapping[str, float]) -> str:
        text = f"{values['tokens_per_second']:,.0f} tokens/s, loss {values.get('loss', 0):.3f}"
        if "eal" in self._evaluated:
            text += (
                f"; {self._split.replace('_', ' ')}: loss {self._evaluated['loss']:.3f}, "
                f"accepted length {self._evaluated['eal']:.2f}"
            )
        return text


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Holds SIGTERM and SIGINT back until the loop has saved. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _agreed(received: list[int]) -> int:
    """The signal that any process has received, or 0."""
    number = max(received, default=0)
    if jax.process_count() > 1:
        return int(multihost_utils.process_allgather(np.int32(number)).max())
    return number
