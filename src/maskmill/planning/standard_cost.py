"""Estimating a run's work from the cost of its family's passes and the objectives that it uses."""

from maskmill.planning.cost import CLIP_FRAMES, Cost, Work, seconds_to_load
from maskmill.planning.recipes import FinetuneRecipe, PretrainRecipe
from maskmill.planning.sizes import Size

_WEIGHT_BYTES = 4  # per parameter
_CHECKPOINT_BYTES = 24  # per parameter: two checkpoints, each with AdamW's two moments
_TRAINING_PASSES = 3  # The backward pass costs about twice the forward pass.


def pretraining_work(run: PretrainRecipe, cost: Cost) -> Work:
    """Estimate a pretraining run. A user's objective counts as one more pass of each example."""
    experiment = cost.experiment(run)
    settings = run.settings
    weights = run.weights
    train_data = [(store, store.source.train_splits) for store in run.stores]
    texts, tokens, patches = cost.average(run, train_data)
    passes = cost.passes(run, tokens, min(patches, settings.max_patches))
    vocabulary = cost.vocabulary(run)
    patch_embedding = patches * passes.per_patch

    flops_per_example = patch_embedding
    images_per_example = 1.0
    if weights.keys() & {"itm", "alignment"}:  # Half of the captions get a wrong image too.
        flops_per_example += passes.pair + patch_embedding / 2
        if not settings.neighbour_negatives:
            images_per_example += 0.5
    if "mlm" in weights and (run.rate or settings.final_rate):
        flops_per_example += passes.pair if settings.mlm_image else passes.text
        masked_tokens = run.rate * (tokens - 2)  # [CLS] and [SEP] are never masked.
        flops_per_example += masked_tokens * 2 * passes.width * (passes.width + vocabulary)
    others = weights.keys() - {"mlm", "itm", "alignment"}
    extra_passes = sum("fuse" in experiment.needs(name).abilities for name in others)
    flops_per_example += passes.pair * extra_passes
    if experiment.trains_embeddings:
        flops_per_example += passes.text + passes.image + patch_embedding

    examples = settings.total_steps(texts) * settings.batch_size
    parameters = passes.parameters + (vocabulary * passes.width if "mlm" in weights else 0)
    seconds_per_image = seconds_to_load(run.image_settings, augment=False)
    return Work(
        items=examples,
        training_flop=_TRAINING_PASSES * examples * flops_per_example,
        passes=0,
        scoring_flop=0,
        kept_bytes=5e6 + _WEIGHT_BYTES * parameters * (1 + len(run.snapshots)),
        checkpoint_bytes=_CHECKPOINT_BYTES * parameters,
        loading_seconds=examples * images_per_example * seconds_per_image,
    )


def _retrieval_pairs(run: FinetuneRecipe, size: Size) -> int:
    """Return how many image-text pairs the joint scorer scores on a retrieval task."""
    all_pairs = 0
    queries = 0
    for split in run.settings.splits:
        images, texts = size.splits.get(split, (0, 0))
        texts = min(texts, images * (run.settings.captions_per_image or texts))
        all_pairs += images * texts
        queries += images + texts
    if run.rerank and not run.rerank.compare:
        return min(all_pairs, run.rerank.k * queries)
    return all_pairs


def task_work(run: FinetuneRecipe, cost: Cost) -> Work:
    """Estimate a scored run: its finetuning, if it has any, and its scoring."""
    settings = run.settings
    source = run.store.source
    size = cost.size(run, run.store)
    patches = 0 if settings.text_only else size.patches
    passes = cost.passes(run, size.tokens, patches)
    patch_embedding = patches * passes.per_patch

    examples = 0
    kept_bytes = 1e6
    if run.seed is not None:
        examples = settings.total_steps(size.texts(settings.train_splits)) * settings.batch_size
        if cost.plan.site.keep_finetuned_weights:
            kept_bytes += _WEIGHT_BYTES * passes.parameters
    images_loaded = 0 if settings.text_only else examples * source.pictures

    is_joint_retrieval = run.used_scorer == "joint" and source.kind == "captions"
    scored_texts = size.texts(settings.splits)
    if run.used_scorer == "dual":
        flops_per_example = passes.text + passes.image + patch_embedding
        scored = size.images(settings.splits) * (CLIP_FRAMES if source.kind == "clips" else 1)
        scoring_flop = scored * (passes.image + patch_embedding) + scored_texts * passes.text
    else:
        flops_per_example = source.pictures * (passes.pair + patch_embedding)
        scored = scored_texts * source.pictures
        if is_joint_retrieval:
            flops_per_example += settings.negatives * passes.pair
            scored = _retrieval_pairs(run, size)
        scoring_flop = scored * (passes.scored_pair or passes.pair)
    return Work(
        items=examples,
        training_flop=_TRAINING_PASSES * examples * flops_per_example,
        passes=scored,
        scoring_flop=scoring_flop,
        kept_bytes=kept_bytes,
        checkpoint_bytes=_CHECKPOINT_BYTES * passes.parameters,
        loading_seconds=images_loaded * seconds_to_load(run.images, settings.augment),
        may_halve=is_joint_retrieval and not run.rerank,
    )
