"""TrainParity 0.1.0 on the cases of training.py that it can express: those of resuming.

    pip install --no-deps --target /tmp/peer trainparity==0.1.0
    PYTHONPATH=/tmp/peer python benchmarks/training_peer.py

It starts a command for each run, and compares the last checkpoints exactly. Its check of accumulation runs a loop of
its own in place of the user's, and it has none for checkpointing or for the updates of several ranks.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

CASES = [
    ("plain", "healthy"),
    ("trainer", "healthy"),
    ("lightning", "healthy"),
    ("plain", "the scheduler is not loaded"),
    ("plain", "the generator is not loaded"),
    ("plain", "strict=False hides that the adapter's keys do not match"),
    ("trainer", "the data starts again"),
    ("lightning", "a counter of its own is not saved"),
]
STOP, STEPS = 2, 4


class Case:
    name, split_step, total_step = "resume", STOP, STEPS

    def command(self, plan: Any) -> list[str]:
        return [sys.executable, __file__, str(plan.run_dir), str(plan.end_step), str(STOP if plan.resume_from else 0)]

    def checkpoint_path(self, run_dir: Path) -> Path:
        return run_dir / "run.pt"

    def observe_checkpoint(self, path: Path) -> dict[str, Any]:
        return {"weights": torch.load(path)["weights"]}


def run(folder: Path, end: int, start: int) -> None:
    """The peer carries one file, so that holds the files of the checkpoint, and the weights that are trained."""
    import training

    loop, fault = CASES[int(os.environ["CASE"])]
    (files := folder / "checkpoint").mkdir(parents=True)
    for name, content in torch.load(folder / "run.pt")["files"].items() if start else ():
        (files / name).parent.mkdir(exist_ok=True)
        (files / name).write_bytes(content.numpy().tobytes())
    if loop == "plain":
        model = (plain := training.Plain(fault)).model
        if start:
            plain.load(files)
        for seed in range(start, end):
            plain.step(training.sentences(seed))
        plain.save(files)
    elif loop == "trainer":
        model = training.lora_llama(fault)
        trainer = training.make_trainer(fault, model, training.sentences(), STEPS, 4)
        trainer.args.output_dir, trainer.args.save_steps = str(files), end
        trainer.add_callback(stopper := training.transformers.TrainerCallback())
        stopper.on_save = lambda args, state, control, **_: setattr(control, "should_training_stop", True)
        trainer.train(resume_from_checkpoint=bool(start))
    else:
        trainer, model, loader = training.make_fit(training.Classifier(fault), training.pictures(), end)
        trainer.fit(model, loader, ckpt_path=files / "last.ckpt" if start else None)
        trainer.save_checkpoint(files / "last.ckpt")
    paths = [path for path in files.rglob("*") if path.is_file() and end == STOP]
    contents = {
        str(path.relative_to(files)): torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        for path in paths
    }
    weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    torch.save({"files": contents, "weights": weights}, folder / "run.pt")


def main() -> None:
    import trainparity

    for number, (loop, fault) in enumerate(CASES):
        start = time.perf_counter()
        result = trainparity.check_resume("training_peer:Case", environment={"CASE": str(number)})
        print(
            f"{result.outcome.value} {time.perf_counter() - start:5.1f} s  {loop}, {fault}: {result.message}",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        run(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    else:
        main()
