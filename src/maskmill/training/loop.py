"""The training loop. One step is one global batch, whose micro-batches add up their gradients."""

import math
import time
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel

from maskmill.core import distributed, watchdog
from maskmill.core.errors import Diverged, InputError, Stopped, warn
from maskmill.core.result import Tuning
from maskmill.core.settings import TrainSettings
from maskmill.data.stream import BatchSplit
from maskmill.masking import Draws
from maskmill.training import hardware, speed, stopping
from maskmill.training.autotune import accelerate_job, micro_batch_of
from maskmill.training.curves import Curves
from maskmill.training.job import Job
from maskmill.training.loading import Loader
from maskmill.training.optimiser import lr_factor, make_optimiser
from maskmill.training.resume import RESUME_FILE, Progress, load_resume, save_resume

_PATCH_COUNTS = ("hidden patches", "all patches")


@dataclass(frozen=True)
class _PendingStep:
    """A finished step whose losses have not yet been read from the device."""

    values: speed.DeviceValues
    counts: dict[str, int]  # of tokens, from `Step.logged_counts`
    lr: float
    seconds: float
    waited: float  # the seconds, among those, that were spent waiting for data


class _Loop:
    """Trains one job. Creating it loads the job's checkpoint, if there is one."""

    def __init__(self, job: Job) -> None:
        compute = job.compute
        self.job = job
        self.learner = job.learner.train()
        self.learner.freeze(job.settings.freeze)
        self.progress, optimiser_state = load_resume(job.scratch, job.learner, job.inputs)
        self.tuning = Tuning(accelerations=accelerate_job(job), micro_batch=micro_batch_of(job))
        split = BatchSplit(job.settings.batch_size, compute.devices, self.tuning["micro_batch"])
        self._parts = split.micro_batches(distributed.rank())  # this rank's slices of a batch
        self._peak_seconds = peak_seconds(job)
        self._is_leader = distributed.rank() == 0

        def factor_of(name: str, settings: TrainSettings) -> float:
            return self.learner.model.lr_factor(name.removeprefix("model."), settings)

        self._optimiser = make_optimiser(self.learner, job.settings, factor_of)
        self._optimiser.load_state_dict(self._optimiser.state_dict() | optimiser_state)
        self._ddp = None
        if compute.devices > 1:
            self._ddp = DistributedDataParallel(
                self.learner, broadcast_buffers=False, find_unused_parameters=job.is_custom
            )
        # The step in training. `progress.step` lags by one, as a step is logged during the next.
        self._step = self.progress.step
        self._pending: _PendingStep | None = None

    def run(self) -> None:
        """Take the remaining steps. Only rank 0 writes the curves."""
        job = self.job
        loader = Loader(job, self._parts, self._step)
        curves = Curves(job, self._step) if self._is_leader else nullcontext()
        with closing(loader), stopping.on_termination(), curves as self._curves:
            self._step_ended_at = self._saved_at = time.monotonic()
            while self._step < job.steps:
                self._take_step(loader)
            self._log_previous_step()

    def _exchanging(self, is_last: bool) -> AbstractContextManager[None]:
        """Return the context of a micro-batch. The ranks exchange gradients after the last."""
        return self._ddp.no_sync() if self._ddp and not is_last else nullcontext()

    def _accumulate(self, loader: Loader) -> tuple[speed.DeviceValues, dict[str, int]]:
        """Accumulate the global batch's gradient. Return the step's values and token counts.

        The values are the same on every rank: the losses, any `_PATCH_COUNTS`, `gradient_norm`, and
        `stop`, which is the number of ranks that have been asked to stop.
        """
        count = len(self._parts)
        first = distributed.rank() * count
        indices = range(first, first + count)  # among the micro-batches of all ranks
        draws = Draws.keyed(self.job.batches.stream.seed, self._step, indices)
        seeds = draws.below("dropout", 2**31)
        shares = []
        loader.begin_step()
        with hardware.autocast(self.job.compute):
            self.learner.begin_step(loader, seeds[:, 0].tolist())
        for number, batch in enumerate(loader, start=1):
            assert batch.step == self._step, "`begin_step` made another number of passes"
            with self._exchanging(number == count):
                with hardware.autocast(self.job.compute):
                    losses = (self._ddp or self.learner)(batch)
                if not losses["loss"].requires_grad:
                    raise InputError(
                        f"{self.job.folder}: the loss depends on no parameter that is trained. "
                        "Name fewer in `freeze`."
                    )
                # DDP averages the ranks' gradients, but these shares must be summed.
                (losses["loss"] * distributed.world_size()).backward()
            if batch.patch_counts is not None:
                losses |= zip(_PATCH_COUNTS, batch.patch_counts, strict=True)
            shares.append(torch.stack([value.detach().float() for value in losses.values()]))
            watchdog.feed()
        sums = torch.stack(shares).sum(dim=0)
        stop_flag = sums.new_full((1,), stopping.requested.is_set())
        totals = distributed.all_reduce_sum(torch.cat([sums, stop_flag]))
        gradients = [p.grad for p in self.learner.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if limit := self.job.settings.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.learner.parameters(), limit, norm)
        names = [*losses, "stop", "gradient_norm"]
        values = speed.DeviceValues(names, torch.cat([totals, norm[None]]))
        return values, batch.token_counts or {}

    def _take_step(self, loader: Loader) -> None:
        """Take one optimiser step. Save a checkpoint first if one is due, or a stop was requested.

        A step's losses are read during the next step, so the device never runs out of work while
        the host waits for them. Only a step that saves a checkpoint waits for its own losses.
        """
        job = self.job
        values, counts = self._accumulate(loader)
        stop = self._log_previous_step()
        if stop or time.monotonic() - self._saved_at >= 60 * job.compute.checkpoint_minutes:
            self._require_finite(values.get())  # Only weights with a finite loss are saved.
            self._save()
        if stop:
            distributed.barrier()  # The first rank to exit ends the others.
            raise Stopped(f"{job.folder}: stopped at step {self._step}. {stopping.resume_advice()}")
        schedule = job.settings.schedule or job.schedule
        factor = lr_factor(self._step, job.steps, job.settings.warmup, schedule)
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.learner.model.end_step()
        if self._is_leader:
            job.after_step(self._step + 1)
        self._step += 1
        now = time.monotonic()
        seconds = now - self._step_ended_at
        self._step_ended_at = now
        self._pending = _PendingStep(
            values, counts, job.settings.lr * factor, seconds, loader.waited
        )

    def _save(self) -> None:
        job = self.job
        self._saved_at = time.monotonic()
        if self._is_leader:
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
        counts = pending.counts | {
            name: round(row.pop(name)) for name in _PATCH_COUNTS if name in row
        }
        for name, count in counts.items():
            progress.counts[name] = progress.counts.get(name, 0) + count
        row |= masking_shares(counts, batch_size)
        row |= speeds(batch_size, self._peak_seconds, pending.waited, pending.seconds)
        if self._curves:
            self._curves.add(progress.step, row, progress.seconds)
            self.job.report(progress.step + 1, self.job.steps)
        progress.step += 1


def masking_shares(counts: dict[str, int], captions: int) -> dict[str, float]:
    """Return the shares of selected tokens, of captions with none, and of hidden patches."""
    shares = {}
    if "selected" in counts:
        shares["realised_rate"] = counts["selected"] / max(1, counts["maskable"])
        shares["empty_share"] = counts["unmasked_captions"] / captions
    if "all patches" in counts:
        shares["realised_image_rate"] = counts["hidden patches"] / max(1, counts["all patches"])
    return shares


def peak_seconds(job: Job) -> float:
    """Return the time that a step's arithmetic would take at its devices' peak FLOP/s."""
    compute = job.compute
    peak = speed.peak_flops(hardware.device(compute), hardware.is_half(compute))
    return job.step_flops / (compute.devices * peak)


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


def train(job: Job) -> tuple[Progress, Tuning]:
    """Train `job.learner` in place, resuming from a checkpoint in `job.scratch` if there is one.

    Return the final progress, and the kernels and micro-batch size that were used.
    """
    loop = _Loop(job)
    loop.run()
    job.learner.cpu()  # Scoring needs the device's memory.
    if not all(parameter.isfinite().all() for parameter in job.learner.parameters()):
        raise Diverged(
            f"{job.folder}: after the last step, some weights are not finite. "
            "Lower the learning rate, which makes a new run."
        )
    return loop.progress, loop.tuning
