"""The training loop. One Lightning step is one global batch, with manual optimisation."""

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
from maskmill.errors import Diverged, MaskmillError, Stopped, warn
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

_LOGGED_POINTS = 250  # Lightning's loggers get about this many steps. curves.csv gets them all.


@dataclass(frozen=True)
class _PendingStep:
    """A finished step whose losses have not yet been read from the device."""

    values: speed.DeviceValues
    counts: dict[str, int]  # of tokens, from `Step.logged_counts`
    lr: float
    flops: float  # of this rank
    seconds: float
    waited: float  # the seconds, among those, that were spent waiting for data


class _Module(pl.LightningModule):
    """Trains one job. Creating it loads the job's checkpoint, if there is one."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job = job
        self.learner = job.learner.train()
        self.progress, self._optimiser_state = load_resume(job.scratch, job.learner, job.inputs)
        # `train` sets these two: this rank's slices of the global batch, and the FLOP counter.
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
        stopping.handle_termination()  # In place of Lightning's handler, which exits with 0.
        self._peak_flops = speed.peak_flops(self.device, hardware.is_half(self.job.compute))
        self._step_ended_at = self._saved_at = time.monotonic()
        # The step in training. `progress.step` lags by one, as a step is logged during the next.
        self._step = self.progress.step
        self._pending: _PendingStep | None = None
        if self.trainer.is_global_zero:
            self._curves = CurveFile(self.job.folder / CURVES_FILE, self.progress.step)

    def _accumulate(self, micro_batches: list[Batch]) -> speed.DeviceValues:
        """Accumulate the gradients of the global batch, and return the step's values.

        The values are the same on every rank: the losses, `gradient_norm`, and `stop`, which is the
        number of ranks that have been asked to stop.
        """
        strategy = self.trainer.strategy
        first = self.global_rank * len(micro_batches)
        indices = range(first, first + len(micro_batches))  # among the micro-batches of all ranks
        draws = Draws.keyed(self.job.batches.stream.seed, self._step, indices)
        seeds = draws.below("dropout", 2**31)
        shares = []
        self.learner.begin_step(micro_batches, seeds[:, 0].tolist())
        for batch in micro_batches:
            skips_sync = isinstance(strategy, DDPStrategy) and batch is not micro_batches[-1]
            with strategy.block_backward_sync() if skips_sync else nullcontext():  # type: ignore[attr-defined]
                losses = self.learner.losses(batch)
                # Under autocast, a term that was computed in fp32 would get bf16 gradients.
                with torch.autocast(self.device.type, enabled=False):
                    # DDP averages the ranks' gradients, but these shares must be summed.
                    self.manual_backward(losses["loss"] * self.trainer.world_size)
            shares.append(torch.stack([value.detach().float() for value in losses.values()]))
        sums = torch.stack(shares).sum(dim=0)
        stop_flag = sums.new_full((1,), stopping.requested.is_set())
        totals = distributed.all_reduce_sum(torch.cat([sums, stop_flag]))
        gradients = [p.grad for p in self.learner.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        return speed.DeviceValues(
            [*losses, "stop", "gradient_norm"], torch.cat([totals, norm[None]])
        )

    def training_step(self, batch: list[Loaded]) -> None:
        """Take one optimiser step. Save a checkpoint first if one is due, or a stop was requested.

        A step's losses are read during the next step, so the device never runs out of work while
        the host waits for them. Only a step that saves a checkpoint waits for its own losses.
        """
        job = self.job
        (loaded,) = batch
        if isinstance(loaded, MaskmillError):
            raise loaded
        if loaded is None:  # The masking strategy needs the model, so the loader built nothing.
            built, counts = job.batches.step(self._step, self.parts, self.learner.model)
            loaded = to_device(built, self.device), counts
        micro_batches, counts = loaded
        waited = time.monotonic() - self._step_ended_at
        values = self._accumulate(micro_batches)
        stop = self._log_previous_step()
        if stop or time.monotonic() - self._saved_at >= 60 * job.compute.checkpoint_minutes:
            self._require_finite(values.get())  # Only weights with a finite loss are saved.
            self._save()
        if stop:
            distributed.barrier()  # The first rank to exit ends the others.
            raise Stopped(f"{job.folder}: stopped at step {self._step}. {stopping.resume_advice()}")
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
        self._step += 1
        now = time.monotonic()
        seconds = now - self._step_ended_at
        self._step_ended_at = now
        self._pending = _PendingStep(
            values, counts, job.settings.lr * factor, flops, seconds, waited
        )

    def on_train_epoch_end(self) -> None:
        self._log_previous_step()

    def _save(self) -> None:
        job = self.job
        self._saved_at = time.monotonic()
        if self.trainer.is_global_zero:
            try:
                save_resume(job.scratch, self.learner, self._optimiser, self.progress, job.inputs)
            except OSError as error:  # Failing here would lose the progress held in memory.
                warn(
                    f"{job.scratch}: no checkpoint at step {self.progress.step} ({error.strerror})."
                )

    def _require_finite(self, row: dict[str, float]) -> None:
        if math.isfinite(row["loss"] + row["gradient_norm"]):
            return
        checkpoint = self.job.scratch / RESUME_FILE
        kept = f"The last good checkpoint is kept: {checkpoint}. " if checkpoint.exists() else ""
        raise Diverged(
            f"{self.job.folder}: training stopped at step {self.progress.step}, where the loss is "
            f"{row['loss']:g} and the gradient's norm {row['gradient_norm']:g}. {kept}"
            "Lower the learning rate or lengthen the warm-up, which makes a new run."
        )

    def _log_previous_step(self) -> bool:
        """Check and record the previous step. Return whether any rank asked to stop during it."""
        pending = self._pending
        if not pending:
            return False
        row = pending.values.get()
        self._require_finite(row)
        stop = row.pop("stop")
        self._pending = None
        self._record(row | {"lr": pending.lr}, pending)
        return bool(stop)

    def _record(self, row: dict[str, float], pending: _PendingStep) -> None:
        """Add a step to the progress, and on rank 0 write its row to the curves and loggers."""
        progress = self.progress
        batch_size = self.job.settings.batch_size
        progress.seconds += pending.seconds
        progress.waited += pending.waited
        progress.peak_seconds += pending.flops / self._peak_flops
        progress.flops += pending.flops * self.job.compute.devices
        progress.counted_steps += 1
        for name, count in pending.counts.items():
            progress.counts[name] = progress.counts.get(name, 0) + count
        if pending.counts:
            row |= masking_shares(pending.counts, batch_size)
        row |= speeds(batch_size, pending.flops / self._peak_flops, pending.waited, pending.seconds)
        if self.trainer.is_global_zero:
            self._curves.add({"step": progress.step, **row, "seconds": round(progress.seconds, 2)})
            if progress.step % max(1, self.job.steps // _LOGGED_POINTS) == 0:
                for logger in self.loggers:
                    logger.log_metrics(row, progress.step)
            self.job.report(progress.step + 1, self.job.steps)
        progress.step += 1


def masking_shares(counts: dict[str, int], captions: int) -> dict[str, float]:
    """Return the share of maskable tokens that were selected, and of captions with none."""
    return {
        "realised_rate": counts["selected"] / max(1, counts["maskable"]),
        "empty_share": counts["unmasked_captions"] / captions,
    }


def speeds(examples: int, peak_seconds: float, waited: float, seconds: float) -> dict[str, float]:
    """Return the throughput, and the shares of `seconds` that went to arithmetic and to waiting.

    peak_seconds: the time that the arithmetic would take at the device's peak FLOP/s.
    waited: the seconds spent waiting for data.
    """
    return {
        "samples_per_second": examples / seconds,
        "flop_utilisation": peak_seconds / seconds,
        "data_wait_share": waited / seconds,
    }


@watchdog.watching()
def train(job: Job) -> tuple[Progress, Tuning]:
    """Train `job.learner` in place, resuming from a checkpoint in `job.scratch` if there is one.

    Return the final progress, and the kernels and micro-batch size that were used.
    """
    compute = job.compute
    module = _Module(job)
    tuning = Tuning(accelerations=accelerate_job(job), micro_batch=micro_batch_of(job))
    split = BatchSplit(job.settings.batch_size, compute.devices, tuning["micro_batch"])
    module.parts = split.micro_batches(distributed.rank())
    module.flops = flop_counter(job, module.parts[0].stop - module.parts[0].start)
    loader = make_loader(job, module.parts, module.progress.step)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, message=".*LeafSpec")
    one_process = compute.devices == 1
    ddp = partial(DDPStrategy, broadcast_buffers=False, find_unused_parameters=job.is_custom)
    trainer = pl.Trainer(
        accelerator=hardware.accelerator(compute),
        devices=compute.devices // compute.nodes,
        num_nodes=compute.nodes,
        strategy="auto" if one_process else ddp(),
        # Without this, Lightning would take its ranks from any Slurm allocation that it runs in.
        plugins=[LightningEnvironment() if one_process else TorchElasticEnvironment()],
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
        raise Diverged(
            f"{job.folder}: after the last step, some weights are not finite. "
            "Lower the learning rate, which makes a new run."
        )
    return module.progress, tuning
