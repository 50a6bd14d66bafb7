"""What pretraining and finetuning share: opening data, and training to a weights file."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from maskmill.data.corpus import Corpus
from maskmill.data.leaks import SCREEN_FILE
from maskmill.data.store import Store
from maskmill.errors import InputError
from maskmill.files import TRAINED_FILE, WEIGHTS_FILE, checksum, read_json, write_json
from maskmill.masking import WORD_CLASSES
from maskmill.settings import ComputeSettings, ImageSettings
from maskmill.study.places import RESULT_FILE, Places
from maskmill.study.progress import LOG_FILE, Meter
from maskmill.study.recipes import FinetuneRecipe, Imported, StoreRecipe, features_of
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.training.loop import masking_shares, speeds, train
from maskmill.training.resume import PREVIOUS_FILE, RESUME_FILE


@dataclass(frozen=True)
class Run:
    """One attempt at a run."""

    folder: Path
    scratch: Path
    places: Places
    compute: ComputeSettings
    meter: Meter

    def note(self, message: str) -> None:
        """Snakemake deletes its own log before each attempt. The run's log keeps them all."""
        if self.meter.writes:
            with suppress(OSError), (self.folder / LOG_FILE).open("a") as log:
                print(datetime.now(UTC).isoformat(timespec="seconds"), message, file=log)

    def job(
        self, model: Any, batches: Any, losses: Any, settings: Any, inputs: Any, flops: Any
    ) -> Job:
        def report(step: int, steps: int) -> None:
            if not begun:
                begun.append(step)
                self.note(f"training from step {step - 1} of {steps}")
            show(step, steps)

        show, begun = self.meter.reporter("training"), list[int]()
        return Job(
            self.folder,
            self.scratch,
            model,
            batches,
            losses,
            settings,
            self.compute,
            inputs,
            report,
            flops,
        )


def open_corpus(
    places: Places, store: StoreRecipe, splits: Sequence[str], images: ImageSettings, **options: Any
) -> Corpus:
    features = features_of(store, images)
    folder = places.folder(features) if features else None
    return Corpus(Store(places.folder(store)), splits, images, folder, **options)


def describe_data(*stores: Store) -> dict[str, Any]:
    """What a result records of its data, so that it can be told without the cache."""
    kept = ["fingerprint", "files", "texts", "images", "skipped", "unofficial_files", "coverage"]
    kept += ["training_images", "training_texts"]
    return {store.folder.name: {key: store.facts.get(key) for key in kept} for store in stores}


def pretraining_inputs(stores: Sequence[Store], screen: Path | None) -> dict[str, Any]:
    inputs = {"data": describe_data(*stores)}
    if screen:
        inputs["screen"] = {screen.name: read_json(screen / SCREEN_FILE, "screen")["stores"]}
    return inputs


def parent_weights(recipe: FinetuneRecipe, places: Places, store: Store) -> tuple[Path, str]:
    """Their file and its checksum, once both they and the data have proved unchanged."""
    folder = places.folder(recipe.parent)
    result, path = read_json(folder / RESULT_FILE, "result"), folder / WEIGHTS_FILE
    expected = (
        recipe.parent.weights_sha256
        if isinstance(recipe.parent, Imported)
        else result["weights_sha256"]
    )
    if not path.exists() or checksum(path) != expected:
        raise InputError(
            f"{path}: missing, or not the weights that this run ended with. Restore the file, or "
            "move the folder away to train it again."
        )
    seen = result.get("inputs", {}).get("data", {}).get(store.folder.name)
    if seen and seen["fingerprint"] != store.facts["fingerprint"]:
        raise InputError(
            f"{store.folder}: holds other data than {folder.name} was pretrained on. Restore the "
            "data, or raise this data set's `revision` in the study, which makes new runs."
        )
    return path, expected


def _word_classes(counts: dict[str, int]) -> dict[str, dict[str, int]]:
    kinds = ("all", "selected")
    return {
        name: {kind: counts.get(f"{kind} {name}", 0) for kind in kinds} for name in WORD_CLASSES
    }


def fit(job: Job, save: Callable[[Path], None], home: Path) -> dict[str, Any]:
    """Train, unless that is done, and return the facts of the training. The weights go in `home`.

    The last step's weights are the run's: no checkpoint is ever picked by a score.
    """
    trained: dict[str, Any] = {}
    if hardware.from_leader((home / TRAINED_FILE).exists() and (home / WEIGHTS_FILE).exists()):
        return read_json(home / TRAINED_FILE, "result")
    progress, how = train(job)
    if hardware.rank() == 0:
        save(home / WEIGHTS_FILE)
        examples = progress.step * job.settings.batch_size
        facts: dict[str, Any] = {"steps": progress.step, "examples": examples}
        facts["seconds"] = progress.seconds
        facts |= how | speeds(examples, progress.peak_seconds, progress.waited, progress.seconds)
        if counts := progress.counts:
            facts |= masking_shares(counts, examples)
            if "synonyms" in counts:
                facts |= {"edits": counts["selected"], "synonyms": counts["synonyms"]}
            else:
                facts["word_classes"] = _word_classes(counts)
        sha256 = checksum(home / WEIGHTS_FILE)
        trained = {"training": facts, "inputs": job.inputs, "weights_sha256": sha256}
        write_json(home / TRAINED_FILE, "result", trained)
        for name in (RESUME_FILE, PREVIOUS_FILE):
            (job.scratch / name).unlink(missing_ok=True)
    return hardware.from_leader(trained)
