"""What pretraining and finetuning share: opening data, and training to a weights file."""

from collections.abc import Sequence
from typing import Any

from maskmill.data.corpus import Corpus
from maskmill.data.store import Store
from maskmill.data.text import WordPieces
from maskmill.files import WEIGHTS_FILE, checksum, read_json, write_json
from maskmill.settings import ImageSettings
from maskmill.study.places import Places
from maskmill.study.recipes import StoreRecipe, features_of
from maskmill.training import hardware
from maskmill.training.loop import Job, masking_shares, train
from maskmill.training.resume import RESUME_FILE
from maskmill.vilt.model import Vilt
from maskmill.vilt.weights import save_model

TRAINED_FILE = "trained.json"


def open_corpus(
    places: Places, store: StoreRecipe, splits: Sequence[str], images: ImageSettings, **options: Any
) -> Corpus:
    features = features_of(store, images)
    folder = places.folder(features) if features else None
    return Corpus(Store(places.folder(store)), splits, images, folder, **options)


def describe_data(*stores: Store) -> dict[str, Any]:
    """What a result records of its data, so that it can be told without the cache."""
    kept = ("fingerprint", "texts", "images", "skipped", "unofficial_files", "coverage")
    return {store.folder.name: {key: store.facts.get(key) for key in kept} for store in stores}


def fit(job: Job, tokenizer: WordPieces) -> dict[str, Any]:
    """Train, unless that is done, and return the facts of the training. The last step's weights
    are the run's: no checkpoint is ever picked by a score."""
    folder = job.folder
    if not ((folder / TRAINED_FILE).exists() and (folder / WEIGHTS_FILE).exists()):
        progress = train(job)
        if hardware.rank() == 0:
            assert isinstance(job.model, Vilt)
            save_model(folder / WEIGHTS_FILE, job.model, tokenizer)
            examples = progress.step * job.settings.batch_size
            facts = {"steps": progress.step, "examples": examples, "seconds": progress.seconds}
            facts |= masking_shares(progress.counts, examples) if progress.counts else {}
            sha256 = checksum(folder / WEIGHTS_FILE)
            trained = {"training": facts, "inputs": job.inputs, "weights_sha256": sha256}
            write_json(folder / TRAINED_FILE, "result", trained)
            (folder / RESUME_FILE).unlink(missing_ok=True)
        hardware.barrier()
    return read_json(folder / TRAINED_FILE, "result")
