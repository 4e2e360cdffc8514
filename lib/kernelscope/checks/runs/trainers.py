"""In a worker: transformers' Trainer and Lightning's, which own their loops, as `step`, `save` and `load`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from tempfile import mkdtemp
from threading import Thread
from typing import Any

from kernelscope.errors import UsageError

TOO_SHORT = "the trainer ends before the batches do. Let it train for longer, or pass a shorter range."


class PausedTrainer:
    """The trainer runs in a thread, and waits wherever it could save. It reads its own data, so no batch is used."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._is_started = False
        self._may_go_on, self._pauses = SimpleQueue[None](), SimpleQueue[BaseException | None]()

    def train(self, folder: Path | None) -> None:
        """If it resumes from a folder, it pauses once that is loaded."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def roots(self) -> dict[str, Any]:
        """What holds its state, by name."""
        return {"model": self.trainer.model, "trainer": self.trainer}

    def step(self, _: object) -> None:
        self.run_to_a_pause()

    def load(self, folder: Path) -> None:
        self.run_to_a_pause(folder)

    def pause(self) -> None:
        self._pauses.put(None)
        self._may_go_on.get()

    def run_to_a_pause(self, folder: Path | None = None) -> None:
        if self._is_started:
            self._may_go_on.put(None)
        else:
            self._is_started = True
            Thread(target=self._to_the_end, args=[folder], daemon=True).start()
        if error := self._pauses.get():
            raise error

    def _to_the_end(self, folder: Path | None) -> None:
        try:
            self.train(folder)
            raise UsageError(TOO_SHORT)
        except BaseException as error:
            self._pauses.put(error)


class OfTransformers(PausedTrainer):
    """A step is one update."""

    is_loading = is_saving = False

    def train(self, folder: Path | None) -> None:
        first, last = (import_module("transformers").TrainerCallback() for _ in range(2))
        first.on_step_begin, last.on_step_end, last.on_save = (
            self._before_a_step,
            self._after_a_step,
            self._after_saving,
        )
        handler = self.trainer.callback_handler
        handler.callbacks = [first, *handler.callbacks, last]
        self.trainer.args.output_dir, self.is_loading = str(folder or mkdtemp()), bool(folder)
        self.trainer.train(resume_from_checkpoint=self.is_loading)

    def _before_a_step(self, *_: object, **__: object) -> None:
        if self.is_loading:
            self.is_loading = False
            self.pause()

    def _after_a_step(self, *_: object, **__: object) -> None:
        self.pause()

    def _after_saving(self, *_: object, **__: object) -> None:
        if self.is_saving:
            self.pause()

    def save(self, folder: Path) -> None:
        settings, usual = self.trainer.args, self.trainer.args.output_dir
        settings.output_dir, self.trainer.control.should_save, self.is_saving = str(folder), True, True
        self.run_to_a_pause()
        settings.output_dir, self.is_saving = usual, False


class OfLightning(PausedTrainer):
    """A step is one epoch, or one update if a ModelCheckpoint saves in the middle of an epoch."""

    def __init__(self, trainer: Any, model: Any, *data: Any) -> None:
        super().__init__(trainer)
        self.model, self.data, self.updates = model, data, 0

    def train(self, folder: Path | None) -> None:
        trainer = self.trainer
        last = import_module(f"{_home(trainer).partition('.trainer')[0]}.callbacks").Checkpoint()
        intervals = ("_every_n_train_steps", "_train_time_interval")
        if any(getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in intervals):
            last.on_train_batch_end = self._after_a_batch
        else:
            last.on_train_epoch_end = lambda *_: self.pause()
        trainer.callbacks.append(last)
        if folder:  # no hook comes between loading and the first draw of the DataLoader
            trainer.fit_loop.run = partial(self._after_loading, trainer.fit_loop.run)
        trainer.fit(self.model, *self.data, ckpt_path=folder and folder / "last.ckpt", weights_only=False)

    def _after_loading(self, fit: Callable[[], None]) -> None:
        self.updates = self.trainer.global_step
        self.pause()
        fit()

    def _after_a_batch(self, *_: object) -> None:
        if self.trainer.global_step > self.updates:
            self.updates = self.trainer.global_step
            self.pause()

    def save(self, folder: Path) -> None:
        only_weights = [getattr(each, "save_weights_only", False) for each in self.trainer.checkpoint_callbacks]
        self.trainer.save_checkpoint(folder / "last.ckpt", weights_only=all(only_weights[:-1] or [False]))

    def roots(self) -> dict[str, Any]:
        schedulers = [each.scheduler for each in self.trainer.lr_scheduler_configs]
        named = {"optimizers": self.trainer.optimizers, "schedulers": schedulers, "trainer": self.trainer}
        return {"model": self.model, **named}


def _home(trainer: object) -> str:
    """The module of the library's class that it inherits from."""
    return next((kind.__module__ for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer"), "")


def paused(built: Any) -> PausedTrainer | None:
    """None unless `build` has returned a trainer."""
    trainer, *arguments = built if isinstance(built, tuple | list) and built else [built]
    if _home(trainer).startswith("transformers.") and not arguments:
        return OfTransformers(trainer)
    if _home(trainer).startswith(("lightning.", "pytorch_lightning.")):
        if not arguments:
            raise UsageError("build must return Lightning's Trainer with the arguments of fit: trainer, model, loader.")
        return OfLightning(trainer, *arguments)
    return None
