"""Finetuning a pretrained model on one task with one seed, and scoring it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from maskmill import distributed
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.data.text.answers import answer_classes, soft_targets
from maskmill.errors import InputError
from maskmill.files import WEIGHTS_FILE, checksum, weights_file
from maskmill.models.api import Heads
from maskmill.models.base import Model, TaskSetup
from maskmill.models.families import DEFAULT_FAMILY, load_family
from maskmill.models.weights import load_model
from maskmill.objectives.building import build_objective
from maskmill.objectives.tasks import Answering, Judging, Ranking
from maskmill.planning.recipes import FinetuneRecipe, Imported
from maskmill.runs.attempt import Attempt, stored_plugins
from maskmill.runs.fit import describe_data, describe_edits, fit, folder_of
from maskmill.runs.result import Inputs, RunResult, read_result
from maskmill.scoring.engine import Scored, Scoring, score_split
from maskmill.scoring.outcomes import outcomes_path, write_outcomes
from maskmill.scoring.reranked import Shortlister
from maskmill.scoring.shortlists import DualScores
from maskmill.training import hardware
from maskmill.training.batches import Batches, BatchOptions
from maskmill.training.corruption import Corruption
from maskmill.training.job import Job
from maskmill.training.learner import Learner

_Task = tuple[Heads, dict[str, nn.Module], dict[str, float], BatchOptions]


class Finetuner:
    def __init__(self, attempt: Attempt, recipe: FinetuneRecipe) -> None:
        self._attempt, self._recipe, self._paths = attempt, recipe, attempt.paths
        parent = recipe.parent
        name = DEFAULT_FAMILY if isinstance(parent, Imported) else parent.family_name
        self._plugin = stored_plugins(parent, attempt.folder).get(name)
        self._family = load_family(self._plugin or name)
        self._store = Store(self._paths.folder(recipe.store))

    def corpus(self, splits: tuple[str, ...], shuffled: bool = False) -> Corpus:
        recipe, parent = self._recipe, self._recipe.parent
        return Corpus(
            self._store,
            splits,
            recipe.images,
            features=folder_of(self._paths, parent.cached_images(recipe.store, recipe.images)),
            shuffled=shuffled,
            text_only=recipe.settings.text_only,
            edits=folder_of(self._paths, parent.task_edits(recipe.store)),
            form=self._family.image_form,
        )

    def _require_same_data(self, run: Path, result: RunResult, verb: str) -> None:
        seen = result["inputs"]["data"].get(self._store.folder.name) if "inputs" in result else None
        if seen and seen["fingerprint"] != self._store.facts["fingerprint"]:
            raise InputError(
                f"{self._store.folder}: holds other data than {run.name} was {verb} on. Restore "
                "the data, or raise this data set's `revision` in the study, which makes new runs."
            )

    def _open_parent(self) -> tuple[Model, str]:
        """Return the model to start from, and the checksum of its run's final weights, once both
        the weights and the data have proved unchanged."""
        parent, snapshot = self._recipe.parent, self._recipe.snapshot
        result = read_result(folder := self._paths.folder(parent))
        final = parent.weights_sha256 if isinstance(parent, Imported) else result["weights_sha256"]
        path = folder / weights_file(snapshot)
        expected = final if snapshot is None else result["snapshots"][str(snapshot)]
        if not path.exists() or checksum(path) != expected:
            raise InputError(
                f"{path}: missing, or not the weights that this run ended with. Restore the file, "
                "or move the folder away to train it again."
            )
        self._require_same_data(folder, result, "pretrained")
        model, tokenizer = load_model(path, self._plugin)
        if not np.array_equal(tokenizer.spelling, self._store.tokenizer.spelling):
            raise InputError(
                f"{folder}: has another vocabulary than the study. Change text.tokenizer."
            )
        return model, final

    def _task(self, training: Corpus) -> _Task:
        """Return the task's heads, its objectives with their weights, and how it is fed."""
        recipe, source = self._recipe, self._recipe.store.source
        options = BatchOptions(augment=recipe.training.augment)
        objective: nn.Module
        if recipe.used_scorer == "dual":
            weights, editing = recipe.parent.dual_finetuning()
            objectives = {name: build_objective(name, self._family, {}, {}, 0) for name in weights}
            options = replace(options, corruption=Corruption(editing=editing), embeds=True)
            return Heads(embed=True), objectives, weights, options
        if source.kind == "captions":
            heads, objective = Heads(rank=True), Ranking(recipe.settings.negatives)
        elif source.kind == "statements":
            heads, objective = Heads(statement_images=source.pictures), Judging()
        else:
            heads = Heads(answers=self._answers(training))
            objective = answering = Answering(heads.answers)
            # Questions with none of these answers are left out.
            has_class = [bool(soft_targets(a, answering.classes)) for a in training.each("answers")]
            options = replace(options, usable=np.flatnonzero(has_class))
        heads = replace(heads, text_only=recipe.settings.text_only)
        return heads, {"task": objective}, {"task": 1.0}, options

    def _answers(self, training: Corpus) -> tuple[str, ...]:
        least = self._recipe.settings.min_answer_count
        if not (answers := answer_classes(filter(None, training.each("consensus")), least)):
            raise InputError(
                f"{self._recipe.store.label}: no answer occurs {least} times in the training "
                "splits. Lower this task's min_answer_count."
            )
        return answers

    def job(self, parent: Model, inputs: Inputs) -> Job:
        recipe, attempt, settings = self._recipe, self._attempt, self._recipe.training
        assert recipe.seed is not None
        training = self.corpus(recipe.settings.train_splits, recipe.shuffled)
        heads, objectives, weights, options = self._task(training)
        model = parent.for_task(TaskSetup(recipe.images, heads, recipe.seed, recipe.dropout))
        batches = Batches([training], objectives, settings, recipe.seed, options)
        trained = model.for_training(batches.stream.size, settings.batch_size, finetuning=True)
        return Job(
            attempt.folder,
            attempt.scratch,
            Learner(trained, objectives, weights),
            batches,
            settings,
            attempt.compute,
            inputs,
            attempt.training_reporter(),
            self._family.schedule,
            is_custom=bool(self._plugin or recipe.scorer),
        )

    def _shortlister(self, split: str) -> Shortlister | None:
        if not (reranking := self._recipe.rerank):
            return None
        by, folder = reranking.by, self._paths.folder(reranking.by)
        self._require_same_data(folder, read_result(folder), "scored")

        def load() -> Model:
            # Its pretrained weights take the same time as its finetuned ones, and are always kept.
            model = load_model(self._paths.folder(by.parent) / WEIGHTS_FILE)[0]
            return model.for_task(TaskSetup(by.images))

        scores, digest = DualScores.load(folder, split), checksum(DualScores.path(folder, split))
        return Shortlister(
            by.name, scores, digest, reranking.k, load if reranking.compare else None
        )

    def _score(
        self, model: Model, weights_sha256: str, training: Corpus | None, out: Path
    ) -> dict[str, Scored]:
        """By split. `out` gets the predictions and the embeddings."""
        recipe, attempt, source = self._recipe, self._attempt, self._recipe.store.source
        model = model.for_task(TaskSetup(recipe.images)).to(hardware.device(attempt.compute))
        # Shards are kept by the weights that made them, so none is ever used for other weights.
        shards, found = attempt.scratch / "scoring" / weights_sha256[:16], {}
        for split in recipe.settings.splits:
            scoring = Scoring(
                split,
                self.corpus((split,)),
                recipe.used_scorer,
                out,
                shards / split,
                recipe.settings.captions_per_image,
                training,
                self._shortlister(split),
                attempt.meter.reporter("scoring"),
                source.train_splits,
                source.fold_size,
                hardware.scores_in_half(attempt.compute),
                may_compile=attempt.compute.compile != "off",
            )
            found[split] = score_split(model, scoring)
        return found

    def _keep(self, by_split: dict[str, Scored]) -> RunResult:
        """Write the outcomes, and return what result.json says of them."""
        attempt = self._attempt
        result = RunResult(scores=[], scorer=self._recipe.used_scorer)
        for split, found in by_split.items():
            if found.outcomes and distributed.rank() == 0:
                write_outcomes(outcomes_path(attempt.folder, split), found.outcomes)
            if found.outcomes:
                result.setdefault("outcomes", []).append(split)
            result["scores"] += [{"split": split, **row} for row in found.rows]
            if found.half_precision:
                result.setdefault("half_precision", {})[split] = found.half_precision
            if found.examples:
                result.setdefault("examples", found.examples)
            for method in found.methods:
                where = {"split": split, "device": hardware.device_name(attempt.compute)}
                result.setdefault("methods", []).append(method | where)
        return result

    def score_again(self, result: RunResult) -> dict[str, Scored]:
        """Score a finished run's weights. Nothing is written to its folder."""
        recipe, attempt = self._recipe, self._attempt
        self._require_same_data(attempt.folder, result, "scored")
        if recipe.seed is None:
            model, sha256 = self._open_parent()
            if sha256 != result["inputs"]["parent_sha256"]:
                raise InputError(
                    f"{attempt.folder}: it scored other weights than {recipe.parent.name} now "
                    "has. `maskmill redo` makes the workflow score the new ones."
                )
            return self._score(model, sha256, None, attempt.scratch)
        path, sha256 = attempt.folder / WEIGHTS_FILE, result["weights_sha256"]
        if not path.exists() or checksum(path) != sha256:
            raise InputError(
                f"{path}: missing, or not the weights that this run ended with. Restore the file, "
                f"or finetune again with `maskmill redo {attempt.folder}`."
            )
        training = self.corpus(recipe.settings.train_splits, recipe.shuffled)
        return self._score(load_model(path, self._plugin)[0], sha256, training, attempt.scratch)

    def run(self) -> RunResult:
        recipe, attempt = self._recipe, self._attempt
        for split in recipe.settings.splits:  # An empty one fails now, and not after the training.
            self.corpus((split,))
        model, parent_sha256 = self._open_parent()
        inputs = Inputs(data=describe_data(self._store), parent_sha256=parent_sha256)
        result, training = RunResult(inputs=inputs), None
        if recipe.seed is not None:
            job = self.job(model, inputs)
            home = attempt.folder if attempt.compute.keep_finetuned_weights else attempt.scratch
            result, (training,) = fit(job, home), job.batches.corpora
            if training.edits:
                result["edits"] = describe_edits([training])
            del job
            model = load_model(home / WEIGHTS_FILE, self._plugin)[0]
        elif recipe.used_scorer == "joint" and not (model.heads.itm or model.heads.rank):
            raise InputError(f"{recipe.parent.name} has no matching head. Set zero_shot to false.")
        sha256 = result.get("weights_sha256", parent_sha256)
        with attempt.meter.scoring():
            result |= self._keep(self._score(model, sha256, training, attempt.folder))
        distributed.barrier()  # The leader is about to remove the shards.
        return result
