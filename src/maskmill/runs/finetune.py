"""Finetuning a pretrained model on one task with one seed, and scoring it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from maskmill.core import distributed
from maskmill.core.errors import InputError
from maskmill.core.files import WEIGHTS_FILE, checksum, weights_file
from maskmill.core.plugin_inputs import only_named_files
from maskmill.core.result import RunInputs, RunResult, read_result
from maskmill.data.fetch import hub
from maskmill.data.sources.base import CHOOSING
from maskmill.data.store.choices import choices_of
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.data.text.answers import answer_classes, soft_targets
from maskmill.models.adapter import build_model, for_training
from maskmill.models.api import Heads, Setup
from maskmill.models.base import Model, TaskSetup
from maskmill.models.families import load_family
from maskmill.models.weights import load_model
from maskmill.objectives.building import build_objectives
from maskmill.objectives.choosing import DualChoosing, JointChoosing
from maskmill.objectives.tasks import Answering, Judging, Ranking
from maskmill.runs.attempt import Attempt, stored_plugins
from maskmill.runs.fit import describe_data, describe_edits, fit, folder_of, priced
from maskmill.scoring.engine import Scoring, SplitScores, score_split
from maskmill.scoring.outcomes import outcomes_path, write_outcomes
from maskmill.scoring.reranked import Shortlister
from maskmill.scoring.shortlists import DualScores
from maskmill.study.recipes.runs import Baseline, FinetuneRecipe, Imported
from maskmill.training import hardware
from maskmill.training.batches import Batches
from maskmill.training.job import Job
from maskmill.training.learner import Learner


class Finetuner:
    """Carries out a finetuning recipe. One without a seed scores its parent without training.

    stand_in: a made-up corpus in place of every split, with which planning builds the job.
    """

    def __init__(
        self, attempt: Attempt, recipe: FinetuneRecipe, stand_in: Corpus | None = None
    ) -> None:
        self._attempt = attempt
        self._recipe = recipe
        self._paths = attempt.paths
        parent = recipe.parent
        name = parent.family_name
        self._plugin = stored_plugins(parent, attempt.folder).get(name)
        self._family = load_family(self._plugin or name)
        self._stand_in = stand_in
        self._store = stand_in.store if stand_in else Store(self._paths.folder(recipe.store))

    def corpus(self, splits: tuple[str, ...], shuffled: bool = False) -> Corpus:
        """Return these splits of the task's data, with images in the form that the model takes."""
        recipe = self._recipe
        parent = self._recipe.parent
        return self._stand_in or Corpus(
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
        """Raise InputError if the task's store has changed since `run` used it.

        `verb` says in the message what that run did with the data.
        """
        recorded = (
            result["inputs"]["data"].get(self._store.folder.name) if "inputs" in result else None
        )
        if recorded and recorded["fingerprint"] != self._store.facts["fingerprint"]:
            raise InputError(
                f"{self._store.folder}: holds other data than {run.name} was {verb} on. Restore "
                "the data, or raise this data set's `revision` in the study, which makes new runs."
            )

    def baseline(self, parent: Baseline, pretrained: bool = True) -> Model:
        """Build a public checkpoint's model. Unless `pretrained`, its weights are random."""
        fuses = "fuse" in self._family.abilities
        setup = Setup(
            parent.model_settings(self._family),
            self._store.tokenizer.size,
            3 * parent.images.patch**2,
            self._recipe.store.text,
            parent.images,
            Heads(rank=fuses, embed=not fuses),
            models=self._paths.models if pretrained else None,
        )
        return build_model(parent.family, setup).eval()

    def _open_parent(self) -> tuple[Model, str]:
        """Return the model to start from, and the checksum of its run's final weights.

        Raise InputError if the weights, the data or the vocabulary are not those of that run.
        """
        parent = self._recipe.parent
        if isinstance(parent, Baseline):
            path = self._paths.models / parent.name / hub.WEIGHTS_FILE
            return self.baseline(parent), checksum(path)
        snapshot = self._recipe.snapshot
        folder = self._paths.folder(parent)
        result = read_result(folder)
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

    def _task(self, parent: Model, batches: Batches) -> tuple[Heads, Batches]:
        """Return the task's heads, and `batches` with the task's objectives."""
        recipe = self._recipe
        source = self._recipe.store.source
        (training,) = batches.corpora
        objective: nn.Module
        if recipe.kind in CHOOSING:
            choices = choices_of(training, recipe.settings)
            embeds = recipe.used_scorer == "dual"
            heads = Heads(embed=embeds, rank=not embeds)
            choosing = DualChoosing if embeds else JointChoosing
            objective = choosing(choices, recipe.settings.negatives)
            batches = replace(batches, usable=np.unique(choices.examples))
        elif recipe.used_scorer == "dual":
            weights, editing = recipe.parent.dual_finetuning()
            tokenizer = training.store.tokenizer
            objectives = build_objectives(
                weights, self._family, {}, parent, tokenizer.size, mask_id=tokenizer.mask_id
            )
            if editing and not training.edits:  # Its parent was pretrained on masks alone.
                editing = replace(editing, rate=0.0)
            return Heads(embed=True), replace(batches, objectives=objectives, editing=editing)
        elif source.kind == "captions":
            heads = Heads(rank=True)
            objective = Ranking(recipe.settings.negatives)
        elif source.kind == "statements":
            heads = Heads(statement_images=source.pictures)
            objective = Judging()
        else:
            heads = Heads(answers=self._answers(training))
            own = training.store.has_own_questions
            objective = answering = Answering(heads.answers, own)
            # Questions with none of these answers are left out.
            has_class = [
                bool(soft_targets(answers, answering.classes, own))
                for answers in training.each("answers")
            ]
            batches = replace(batches, usable=np.flatnonzero(has_class))
        heads = replace(heads, text_only=recipe.settings.text_only)
        return heads, replace(batches, objectives={"task": objective})

    def _answers(self, training: Corpus) -> tuple[str, ...]:
        """Return the answers that are frequent enough in training to become classes."""
        min_count = self._recipe.settings.min_answer_count
        answers = answer_classes(
            filter(None, training.each("consensus")), min_count, training.store.has_own_questions
        )
        if not answers:
            raise InputError(
                f"{self._recipe.store.label}: no answer occurs {min_count} times in the training "
                "splits. Lower this task's min_answer_count."
            )
        return answers

    def job(self, parent: Model, inputs: RunInputs) -> Job:
        """Return the job that finetunes `parent`, with the task's heads, on the training splits."""
        recipe = self._recipe
        attempt = self._attempt
        settings = self._recipe.training
        assert recipe.seed is not None
        training = self.corpus(recipe.settings.train_splits, recipe.shuffled)
        heads, batches = self._task(parent, Batches([training], {}, settings, recipe.seed))
        model = parent.for_task(TaskSetup(recipe.images, heads, recipe.seed, recipe.dropout))
        trainable = for_training(
            model, self._family, batches.stream.size, settings.batch_size, finetuning=True
        )
        return Job(
            attempt.folder,
            attempt.scratch,
            Learner(trainable, batches.objectives, dict.fromkeys(batches.objectives, 1.0)),
            batches,
            settings,
            attempt.compute,
            inputs,
            attempt.training_reporter(),
            self._family.schedule,
            is_custom=bool(self._plugin or recipe.scorer),
        )

    def _shortlister(self, split: str) -> Shortlister | None:
        reranking = self._recipe.rerank
        if not reranking:
            return None
        dual_run = reranking.by
        folder = self._paths.folder(reranking.by)
        self._require_same_data(folder, read_result(folder), "scored")

        def load() -> Model:
            # This model is only timed. The pretrained weights are as fast as the finetuned ones,
            # and unlike those they are always kept.
            model = load_model(self._paths.folder(dual_run.parent) / WEIGHTS_FILE)[0]
            return model.for_task(TaskSetup(dual_run.images))

        scores = DualScores.load(folder, split)
        digest = checksum(DualScores.path(folder, split))
        return Shortlister(
            dual_run.name, scores, digest, reranking.k, load if reranking.compare else None
        )

    def _score(
        self, model: Model, weights_sha256: str, training: Corpus | None, out: Path
    ) -> dict[str, SplitScores]:
        """Score every split of the task. The folder `out` gets the predictions and embeddings."""
        recipe = self._recipe
        attempt = self._attempt
        source = self._recipe.store.source
        model = model.for_task(TaskSetup(recipe.images)).to(hardware.device(attempt.compute))
        # The folder is named after the weights, so shards are never reused for other weights.
        shards = attempt.scratch / "scoring" / weights_sha256[:16]
        by_split = {}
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
                task=recipe.settings,
            )
            by_split[split] = score_split(model, scoring)
        return by_split

    def _record_scores(self, by_split: dict[str, SplitScores]) -> RunResult:
        """Write the files of outcomes, and return the part of result.json that covers scoring."""
        attempt = self._attempt
        result = RunResult(scores=[], scorer=self._recipe.used_scorer)
        for split, scored in by_split.items():
            if scored.outcomes and distributed.rank() == 0:
                write_outcomes(outcomes_path(attempt.folder, split), scored.outcomes)
            if scored.outcomes:
                result.setdefault("outcomes", []).append(split)
            result["scores"] += [{"split": split, **row} for row in scored.rows]
            if scored.half_precision:
                result.setdefault("half_precision", {})[split] = scored.half_precision
            if scored.examples:
                result.setdefault("examples", scored.examples)
            for method in scored.methods:
                context = {"split": split, "device": hardware.device_name(attempt.compute)}
                result.setdefault("methods", []).append(method | context)
        return result

    def score_again(self, result: RunResult) -> dict[str, SplitScores]:
        """Score a finished run's weights again, by split. Nothing is written to its folder."""
        recipe = self._recipe
        attempt = self._attempt
        self._require_same_data(attempt.folder, result, "scored")
        if recipe.seed is None:
            model, sha256 = self._open_parent()
            if sha256 != result["inputs"]["parent_sha256"]:
                raise InputError(
                    f"{attempt.folder}: it scored other weights than {recipe.parent.name} now "
                    "has. `maskmill redo` makes the workflow score the new ones."
                )
            return self._score(model, sha256, None, attempt.scratch)
        path = attempt.folder / WEIGHTS_FILE
        sha256 = result["weights_sha256"]
        if not path.exists() or checksum(path) != sha256:
            raise InputError(
                f"{path}: missing, or not the weights that this run ended with. Restore the file, "
                f"or finetune again with `maskmill redo {attempt.folder}`."
            )
        training = self.corpus(recipe.settings.train_splits, recipe.shuffled)
        return self._score(load_model(path, self._plugin)[0], sha256, training, attempt.scratch)

    def run(self) -> RunResult:
        """Finetune if the recipe has a seed, then score, and return the content of result.json."""
        with only_named_files(filter(None, [self._plugin]), self._paths.models):
            return self._run()

    def _run(self) -> RunResult:
        recipe = self._recipe
        attempt = self._attempt
        for split in recipe.settings.splits:  # An empty split fails now, and not after training.
            self.corpus((split,))
        model, parent_sha256 = self._open_parent()
        inputs = RunInputs(data=describe_data(self._store), parent_sha256=parent_sha256)
        result = RunResult(inputs=inputs)
        training = None
        if recipe.seed is not None:
            # Counting changes the model that it is given, so each job gets one of its own.
            job = priced(lambda: self.job(self._open_parent()[0], inputs), attempt.scratch)
            keeps_weights = attempt.compute.keep_finetuned_weights
            weights_folder = attempt.folder if keeps_weights else attempt.scratch
            result = fit(job, weights_folder)
            (training,) = job.batches.corpora
            if training.edits:
                result["edits"] = describe_edits([training])
            del job
            model = load_model(weights_folder / WEIGHTS_FILE, self._plugin)[0]
        elif recipe.used_scorer == "joint" and not (model.heads.itm or model.heads.rank):
            raise InputError(f"{recipe.parent.name} has no matching head. Set zero_shot to false.")
        if isinstance(recipe.parent, Baseline):
            result["weights_sha256"] = parent_sha256
        sha256 = result.get("weights_sha256", parent_sha256)
        with attempt.meter.scoring():
            result |= self._record_scores(self._score(model, sha256, training, attempt.folder))
        distributed.barrier()  # Rank 0 is about to remove the shards.
        return result
