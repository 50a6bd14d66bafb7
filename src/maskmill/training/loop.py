"""Lightning runs the loop. One training step is one global batch, with manual optimisation."""

import logging
import math
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from maskmill import distributed
from maskmill.data.stream import BatchSplit
from maskmill.errors import MaskmillError, Stopped, warn
from maskmill.files import CURVES_FILE
from maskmill.masking import Draws
from maskmill.models.packing import Batch, to_device
from maskmill.runs.result import Tuning
from maskmill.settings import TrainSettings
from maskmill.training import hardware, speed, stopping, watchdog
from maskmill.training.autotune import accelerate_job, flop_counter, micro_batch_of
from maskmill.training.curves import CurveFile, make_loggers
from maskmill.training.job import Job
from maskmill.training.loading import Loaded, make_loader
from maskmill.training.optimiser import lr_factor, make_optimiser
from maskmill.training.resume import RESUME_FILE, Progress, load_resume, save_resume

_LOGGED_POINTS = 250


@dataclass(frozen=True)
class _PendingStep:
    """A step whose numbers have not been read yet."""

    reading: speed.DeviceValues
    counts: dict[str, int]
    lr: float
    flops: float
    seconds: float
    waited: float


class _Module(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job, self.learner = job, job.learner.train()
        self.progress, self._optimiser_state = load_resume(job.scratch, job.learner, job.inputs)
        self.parts: list[slice] = []
        self.flops: Callable[[Batch], float] = lambda _: 0.0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        def factor_of(name: str, settings: TrainSettings) -> float:
            return self.learner.model.lr_factor(name.removeprefix("model."), settings)

        self._optimiser = make_optimiser(self.learner, self.job.settings, factor_of)
        state = self._optimiser.state_dict() | {"state": self._optimiser_state}
        self._optimiser.load_state_dict(state)
        self._optimiser_state = {}
        return self._optimiser

    def on_train_start(self) -> None:
        stopping.heed_termination()  # In place of Lightning's handler, which exits with 0.
        self._peak = speed.peak_flops(self.device, hardware.is_half(self.job.compute))
        self._clock = self._saved = self._returned = time.monotonic()
        self._step = self.progress.step  # The progress is one step behind.
        self._pending: _PendingStep | None = None
        if self.trainer.is_global_zero:
            self._curves = CurveFile(self.job.folder / CURVES_FILE, self.progress.step)

    def _accumulate(self, micro_batches: list[Batch]) -> speed.DeviceValues:
        """Add up the global batch's gradients. The reading has its losses, the same on every rank,
        and as `stop` how many ranks have been told to stop."""
        strategy = self.trainer.strategy
        first = self.global_rank * len(micro_batches)
        places = range(first, first + len(micro_batches))
        seeds = Draws.keyed(self.job.batches.stream.seed, self._step, places).below(
            "dropout", 2**31
        )
        shares = []
        self.learner.begin_step(micro_batches, seeds[:, 0].tolist())
        for batch in micro_batches:
            waits = isinstance(strategy, DDPStrategy) and batch is not micro_batches[-1]
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                losses = self.learner.losses(batch)
                # Under autocast, a term that was computed in fp32 would get bf16 gradients.
                with torch.autocast(self.device.type, enabled=False):
                    # DDP averages the ranks' gradients, and these shares must be summed.
                    self.manual_backward(losses["loss"] * self.trainer.world_size)
            shares.append(torch.stack([value.detach().float() for value in losses.values()]))
        sums = torch.stack(shares).sum(dim=0)
        told = sums.new_full((1,), stopping.requested.is_set())
        totals = distributed.add_up(torch.cat([sums, told]))
        gradients = [p.grad for p in self.learner.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        return speed.DeviceValues(
            [*losses, "stop", "gradient_norm"], torch.cat([totals, norm[None]])
        )

    def training_step(self, batch: list[Loaded]) -> None:
        """A step's numbers are read during the next, so the host never waits for an idle device.
        Only a checkpoint waits for its own step's."""
        job, (loaded,) = self.job, batch
        if isinstance(loaded, MaskmillError):
            raise loaded
        if loaded is None:
            made, counts = job.batches.step(self._step, self.parts, self.learner.model)
            loaded = to_device(made, self.device), counts
        micro_batches, counts = loaded
        waited = time.monotonic() - self._returned
        reading = self._accumulate(micro_batches)
        stop = self._log_previous_step()
        if stop or time.monotonic() - self._saved >= 60 * job.compute.checkpoint_minutes:
            self._require_finite(reading.get())  # So a checkpoint's weights give a finite loss.
            self._save()
        if stop:
            distributed.barrier()  # The first rank to exit ends the others.
            raise Stopped(f"{job.folder}: stopped at step {self._step}. {stopping.way_on()}")
        factor = lr_factor(self._step, job.steps, job.settings.warmup, job.schedule)
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimizers().step()  # type: ignore[union-attr]
        self._optimiser.zero_grad()
        self.learner.model.end_step()
        if self.trainer.is_global_zero:
            job.after_step(self._step + 1)
        watchdog.feed()
        flops = sum(map(self.flops, micro_batches))
        self._step, self._returned = self._step + 1, time.monotonic()
        seconds, self._clock = self._returned - self._clock, self._returned
        self._pending = _PendingStep(
            reading, counts, job.settings.lr * factor, flops, seconds, waited
        )

    def on_train_epoch_end(self) -> None:
        self._log_previous_step()

    def _save(self) -> None:
        job, self._saved = self.job, time.monotonic()
        if self.trainer.is_global_zero:
            try:
                save_resume(job.scratch, self.learner, self._optimiser, self.progress, job.inputs)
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

    def _log_previous_step(self) -> bool:
        """Check and record the step before. Return whether the ranks agreed in it to stop."""
        if not (taken := self._pending):
            return False
        self._require_finite(row := taken.reading.get())
        stop, self._pending = row.pop("stop"), None
        self._record(row | {"lr": taken.lr}, taken)
        return bool(stop)

    def _record(self, row: dict[str, float], taken: _PendingStep) -> None:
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


@watchdog.watching()
def train(job: Job) -> tuple[Progress, Tuning]:
    """Train `job.learner` in place, from the folder's checkpoint if it has one. Also return how."""
    compute, module = job.compute, _Module(job)
    how = Tuning(accelerations=accelerate_job(job), micro_batch=micro_batch_of(job))
    split = BatchSplit(job.settings.batch_size, compute.devices, how["micro_batch"])
    module.parts = split.micro_batches(distributed.rank())
    module.flops = flop_counter(job, module.parts[0].stop - module.parts[0].start)
    loader = make_loader(job, module.parts, module.progress.step)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, message=".*LeafSpec")
    alone = compute.devices == 1
    ddp = partial(DDPStrategy, broadcast_buffers=False, find_unused_parameters=job.is_custom)
    trainer = pl.Trainer(
        accelerator=hardware.accelerator(compute),
        devices=compute.devices // compute.nodes,
        num_nodes=compute.nodes,
        strategy="auto" if alone else ddp(),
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
    if not all(parameter.isfinite().all() for parameter in job.learner.parameters()):
        raise MaskmillError(f"{job.folder}: the last step broke the weights. Lower the lr.")
    return module.progress, how
