"""Lightning runs the loop. One training step is one global batch, with manual optimisation."""

import logging
import math
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from maskmill.data.stream import Layout, Stream
from maskmill.errors import MaskmillError, Stopped
from maskmill.files import warn
from maskmill.masking import Draws
from maskmill.settings import ComputeSettings, TrainSettings, VilemTraining
from maskmill.training import hardware, stopping
from maskmill.training.curves import CurveFile, make_loggers
from maskmill.training.optimiser import lr_factor, make_optimiser
from maskmill.training.resume import RESUME_FILE, Progress, load_resume, save_resume

Step = tuple[list[Any], dict[str, int]]  # one rank's micro-batches, and counts to be logged
_LOGGED_POINTS = 250


class Batches(Protocol):
    stream: Stream

    def step(self, step: int, parts: list[slice]) -> Step: ...


@runtime_checkable
class Stepwise(Protocol):
    """A model that must see a rank's whole step first. Only `end_step` may change its state."""

    def begin_step(self, batches: list[Any]) -> None: ...

    def end_step(self) -> None: ...


@dataclass(frozen=True)
class Job:
    folder: Path  # for the curves
    scratch: Path  # for the checkpoints
    model: Any  # a torch module
    batches: Batches
    losses: Callable[[Any, Any], dict[str, Tensor]]  # (model, micro-batch), with a key "loss"
    settings: TrainSettings
    compute: ComputeSettings
    inputs: dict[str, Any]  # fingerprints that a checkpoint must share, to be resumed
    report: Callable[[int, int], None]  # told (steps taken, steps in all)

    @property
    def steps(self) -> int:
        return self.settings.total_steps(self.batches.stream.size)


class _Steps(Dataset[Step]):
    def __init__(self, batches: Batches, parts: list[slice]) -> None:
        self._batches, self._parts = batches, parts

    def __getitem__(self, step: int) -> Step:
        return self._batches.step(step, self._parts)


def _unchanged(step: Step) -> Step:
    return step


class _Module(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job, self.model = job, job.model.train()
        self._stepwise = isinstance(job.model, Stepwise)
        self.progress, self._optimiser_state = load_resume(job.scratch, job.model, job.inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._optimiser = make_optimiser(self.model, self.job.settings)
        state = self._optimiser.state_dict() | {"state": self._optimiser_state}
        self._optimiser.load_state_dict(state)
        self._optimiser_state = {}
        return self._optimiser

    def on_train_start(self) -> None:
        stopping.heed_termination()  # In place of Lightning's handler, which exits with 0.
        self._clock = self._saved = time.monotonic()
        if self.trainer.is_global_zero:
            self._curves = CurveFile(self.job.folder / "curves.csv", self.progress.step)

    def _accumulate(self, micro_batches: list[Any]) -> dict[str, float]:
        """Add up the global batch's gradients. Return its losses, the same on every rank, and as
        `stop` how many ranks have been told to stop."""
        strategy, step = self.trainer.strategy, self.progress.step
        first = self.global_rank * len(micro_batches)
        places = range(first, first + len(micro_batches))
        seeds = Draws.keyed(self.job.batches.stream.seed, step, places).below("dropout", 2**31)
        shares = []
        for batch, seed in zip(micro_batches, seeds[:, 0].tolist(), strict=True):
            _seed_dropout(self.device, seed)
            waits = isinstance(strategy, DDPStrategy) and batch is not micro_batches[-1]
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                losses = self.job.losses(self.model, batch)
                # DDP averages the ranks' gradients, and these shares must be summed.
                self.manual_backward(losses["loss"] * self.trainer.world_size)
            shares.append(torch.stack([value.detach().float() for value in losses.values()]))
        sums = torch.stack(shares).sum(dim=0)
        told = sums.new_tensor([stopping.requested.is_set()])
        totals = strategy.reduce(torch.cat([sums, told]), reduce_op="sum")
        return dict(zip([*losses, "stop"], totals.tolist(), strict=True))

    def training_step(self, batch: Step) -> None:
        job, progress, (micro_batches, counts) = self.job, self.progress, batch
        model: Any = self.model
        if self._stepwise:
            model.begin_step(micro_batches)
        row = self._accumulate(micro_batches)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        row["gradient_norm"] = torch.nn.utils.get_total_norm(gradients, foreach=True).item()
        if not math.isfinite(row["loss"] + row["gradient_norm"]):
            raise self._diverged(row)
        # Saved before the update, when these weights have just proved to give a finite loss.
        due = time.monotonic() - self._saved >= 60 * job.compute.checkpoint_minutes
        if row.pop("stop"):
            self._save()
            hardware.barrier()  # The first rank to exit ends the others.
            raise Stopped(
                f"{job.folder}: stopped at step {progress.step}. The same command goes on."
            )
        if due:
            self._save()
        cosine = isinstance(job.settings, VilemTraining)
        factor = lr_factor(progress.step, job.steps, job.settings.warmup, cosine)
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimizers().step()  # type: ignore[union-attr]
        self._optimiser.zero_grad()
        if self._stepwise:
            model.end_step()
        self._record(row | {"lr": job.settings.lr * factor}, counts)

    def _save(self) -> None:
        job, self._saved = self.job, time.monotonic()
        if self.trainer.is_global_zero:
            try:
                save_resume(job.scratch, self.model, self._optimiser, self.progress, job.inputs)
            except OSError as error:  # To end here would lose what only memory holds.
                warn(
                    f"{job.scratch}: no checkpoint at step {self.progress.step} ({error.strerror})."
                )

    def _diverged(self, row: dict[str, float]) -> MaskmillError:
        checkpoint = self.job.scratch / RESUME_FILE
        kept = f"The last good checkpoint is kept: {checkpoint}. " if checkpoint.exists() else ""
        return MaskmillError(
            f"{self.job.folder}: training stopped at step {self.progress.step}, where the loss is "
            f"{row['loss']:g} and the gradient's norm {row['gradient_norm']:g}. {kept}"
            "Lower the learning rate or lengthen the warm-up, which makes a new run."
        )

    def _record(self, row: dict[str, float], counts: dict[str, int]) -> None:
        progress, now = self.progress, time.monotonic()
        progress.seconds, self._clock = progress.seconds + now - self._clock, now
        for name, count in counts.items():
            progress.counts[name] = progress.counts.get(name, 0) + count
        if counts:
            row |= masking_shares(counts, self.job.settings.batch_size)
        if self.trainer.is_global_zero:
            self._curves.add({"step": progress.step, **row, "seconds": round(progress.seconds, 2)})
            if progress.step % max(1, self.job.steps // _LOGGED_POINTS) == 0:
                for logger in self.loggers:
                    logger.log_metrics(row, progress.step)
            self.job.report(progress.step + 1, self.job.steps)
        progress.step += 1


def masking_shares(counts: dict[str, int], captions: int) -> dict[str, float]:
    return {
        "realised_rate": counts["selected"] / max(1, counts["maskable"]),
        "empty_share": counts["unmasked_captions"] / captions,
    }


def _seed_dropout(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def train(job: Job) -> Progress:
    """Train `job.model` in place, from the folder's checkpoint if it has one."""
    compute, module = job.compute, _Module(job)
    layout = Layout(job.settings.batch_size, compute.devices, compute.micro_batch)
    loader = DataLoader(
        _Steps(job.batches, layout.micro_batches(hardware.rank())),
        batch_size=None,
        sampler=range(module.progress.step, job.steps),
        collate_fn=_unchanged,  # type: ignore[arg-type]
        num_workers=compute.workers,
        worker_init_fn=stopping.outlast_signals,
        pin_memory=hardware.accelerator(compute) == "cuda",
    )
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, message=".*LeafSpec")
    alone = compute.devices == 1
    trainer = pl.Trainer(
        accelerator=hardware.accelerator(compute),
        devices=compute.devices // compute.nodes,
        num_nodes=compute.nodes,
        strategy="auto" if alone else DDPStrategy(broadcast_buffers=False),
        # Or Lightning would take its ranks from any Slurm allocation that it happens to be in.
        plugins=[LightningEnvironment() if alone else TorchElasticEnvironment()],
        precision=hardware.precision(compute),  # type: ignore[arg-type]
        logger=make_loggers(job.folder, compute.loggers, module.progress.step),
        max_epochs=1,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with stopping.termination_restored():
        trainer.fit(module, loader)
    if not all(parameter.isfinite().all() for parameter in job.model.parameters()):
        raise MaskmillError(f"{job.folder}: the last step broke the weights. Lower the lr.")
    return module.progress
