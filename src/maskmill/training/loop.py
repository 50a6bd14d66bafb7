"""Lightning runs the loop. One training step is one global batch, with manual optimisation."""

import logging
import math
import time
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader, Dataset

from maskmill.data.stream import Layout
from maskmill.errors import MaskmillError, Stopped
from maskmill.files import CURVES_FILE, warn
from maskmill.masking import Draws
from maskmill.settings import VilemTraining
from maskmill.training import hardware, speed, stopping
from maskmill.training.adapting import accelerate_job, micro_batch_of
from maskmill.training.curves import CurveFile, make_loggers
from maskmill.training.job import Batches, Job, Step, Stepwise
from maskmill.training.optimiser import lr_factor, make_optimiser
from maskmill.training.resume import RESUME_FILE, Progress, load_resume, save_resume

_LOGGED_POINTS = 250


class _Steps(Dataset[Step]):
    def __init__(self, batches: Batches, parts: list[slice]) -> None:
        self._batches, self._parts = batches, parts

    def __getitem__(self, step: int) -> Step:
        return self._batches.step(step, self._parts)


def _unchanged(step: Step) -> Step:
    return step


@dataclass(frozen=True)
class _Taken:
    """A step whose numbers have not been read yet."""

    reading: speed.Reading
    counts: dict[str, int]
    lr: float
    flops: float
    seconds: float
    waited: float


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
        self._peak = speed.peak_flops(self.device, hardware.is_half(self.job.compute))
        self._clock = self._saved = self._returned = time.monotonic()
        self._step = self.progress.step  # The progress is one step behind.
        self._pending: _Taken | None = None
        if self.trainer.is_global_zero:
            self._curves = CurveFile(self.job.folder / CURVES_FILE, self.progress.step)

    def _accumulate(self, micro_batches: list[Any]) -> speed.Reading:
        """Add up the global batch's gradients. The reading has its losses, the same on every rank,
        and as `stop` how many ranks have been told to stop."""
        strategy = self.trainer.strategy
        first = self.global_rank * len(micro_batches)
        places = range(first, first + len(micro_batches))
        seeds = Draws.keyed(self.job.batches.stream.seed, self._step, places).below(
            "dropout", 2**31
        )
        shares = []
        if self._stepwise:
            self.model.begin_step(micro_batches)
        for batch, seed in zip(micro_batches, seeds[:, 0].tolist(), strict=True):
            _seed_dropout(self.device, seed)
            waits = isinstance(strategy, DDPStrategy) and batch is not micro_batches[-1]
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                losses = self.job.losses(self.model, batch)
                # DDP averages the ranks' gradients, and these shares must be summed.
                self.manual_backward(losses["loss"] * self.trainer.world_size)
            shares.append(torch.stack([value.detach().float() for value in losses.values()]))
        sums = torch.stack(shares).sum(dim=0)
        told = sums.new_full((1,), stopping.requested.is_set())
        totals = strategy.reduce(torch.cat([sums, told]), reduce_op="sum")
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        return speed.Reading([*losses, "stop", "gradient_norm"], torch.cat([totals, norm[None]]))

    def training_step(self, batch: Step) -> None:
        """A step's numbers are read during the next, so the host never waits for an idle device.
        Only a checkpoint waits for its own step's."""
        job, (micro_batches, counts) = self.job, batch
        waited = time.monotonic() - self._returned
        reading = self._accumulate(micro_batches)
        stop = self._settle()
        if stop or time.monotonic() - self._saved >= 60 * job.compute.checkpoint_minutes:
            self._require_finite(reading.get())  # So a checkpoint's weights give a finite loss.
            self._save()
        if stop:
            hardware.barrier()  # The first rank to exit ends the others.
            raise Stopped(f"{job.folder}: stopped at step {self._step}. The same command goes on.")
        cosine = isinstance(job.settings, VilemTraining)
        factor = lr_factor(self._step, job.steps, job.settings.warmup, cosine)
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimizers().step()  # type: ignore[union-attr]
        self._optimiser.zero_grad()
        if self._stepwise:
            self.model.end_step()
        flops = sum(job.flops(self.model, each) for each in micro_batches)
        self._step, self._returned = self._step + 1, time.monotonic()
        seconds, self._clock = self._returned - self._clock, self._returned
        self._pending = _Taken(reading, counts, job.settings.lr * factor, flops, seconds, waited)

    def on_train_epoch_end(self) -> None:
        self._settle()

    def _save(self) -> None:
        job, self._saved = self.job, time.monotonic()
        if self.trainer.is_global_zero:
            try:
                save_resume(job.scratch, self.model, self._optimiser, self.progress, job.inputs)
            except OSError as error:  # To end here would lose what only memory holds.
                warn(
                    f"{job.scratch}: no checkpoint at step {self.progress.step} ({error.strerror})."
                )

    def _require_finite(self, row: dict[str, float]) -> None:
        if math.isfinite(row["loss"] + row["gradient_norm"]):
            return
        checkpoint = self.job.scratch / RESUME_FILE
        kept = f"The last good checkpoint is kept: {checkpoint}. " if checkpoint.exists() else ""
        raise MaskmillError(
            f"{self.job.folder}: training stopped at step {self.progress.step}, where the loss is "
            f"{row['loss']:g} and the gradient's norm {row['gradient_norm']:g}. {kept}"
            "Lower the learning rate or lengthen the warm-up, which makes a new run."
        )

    def _settle(self) -> bool:
        """Check and record the step before. Return whether the ranks agreed in it to stop."""
        if not (taken := self._pending):
            return False
        self._require_finite(row := taken.reading.get())
        stop, self._pending = row.pop("stop"), None
        self._record(row | {"lr": taken.lr}, taken)
        return bool(stop)

    def _record(self, row: dict[str, float], taken: _Taken) -> None:
        progress, size = self.progress, self.job.settings.batch_size
        progress.seconds += taken.seconds
        progress.waited += taken.waited
        progress.peak_seconds += taken.flops / self._peak
        for name, count in taken.counts.items():
            progress.counts[name] = progress.counts.get(name, 0) + count
        row |= masking_shares(taken.counts, size) if taken.counts else {}
        row |= speeds(size, taken.flops / self._peak, taken.waited, taken.seconds)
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


def speeds(examples: int, peak_seconds: float, waited: float, seconds: float) -> dict[str, float]:
    """peak_seconds: what the arithmetic would take at the device's peak."""
    return {
        "samples_per_second": examples / seconds,
        "flop_utilisation": peak_seconds / seconds,
        "data_wait_share": waited / seconds,
    }


def _seed_dropout(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def train(job: Job) -> tuple[Progress, dict[str, Any]]:
    """Train `job.model` in place, from the folder's checkpoint if it has one. Also return how."""
    compute, module = job.compute, _Module(job)
    how = {
        "accelerations": accelerate_job(job),
        "micro_batch": (micro_batch := micro_batch_of(job)),
    }
    layout = Layout(job.settings.batch_size, compute.devices, micro_batch)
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
    return module.progress, how
