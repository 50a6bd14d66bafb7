"""The work of a run, from what its family's passes cost and which passes its objectives ask for."""

from maskmill.planning.cost import CLIP_FRAMES, Cost, Work, seconds_to_load
from maskmill.planning.recipes import FinetuneRecipe, PretrainRecipe

_CHECKPOINT_BYTES = 24  # a parameter: two checkpoints, each with AdamW's two moments


def pretraining_work(run: PretrainRecipe, cost: Cost) -> Work:
    """A user's objective is taken to need one more pass of each example."""
    experiment, settings, weights = cost.experiment(run), run.settings, run.weights
    texts, tokens, patches = cost.average(run, [(s, s.source.train_splits) for s in run.stores])
    passes = cost.passes(run, tokens, min(patches, settings.max_patches))
    vocabulary, embedding = cost.vocabulary(run), patches * passes.per_patch
    each, images = embedding, 1.0
    if weights.keys() & {"itm", "alignment"}:  # Half of the captions get a wrong image too.
        each += passes.pair + embedding / 2
        images += 0 if settings.neighbour_negatives else 0.5
    if "mlm" in weights and (run.rate or settings.final_rate):
        each += passes.pair if settings.mlm_image else passes.text
        each += run.rate * (tokens - 2) * 2 * passes.width * (passes.width + vocabulary)
    others = [experiment.needs(n).abilities for n in weights.keys() - {"mlm", "itm", "alignment"}]
    each += passes.pair * sum("fuse" in abilities for abilities in others)
    if experiment.trains_embeddings:
        each += passes.text + passes.image + embedding
    items = settings.total_steps(texts) * settings.batch_size
    parameters = passes.parameters + (vocabulary * passes.width if "mlm" in weights else 0)
    loading = items * images * seconds_to_load(run.image_settings, augment=False)
    kept = 4 * parameters * (1 + len(run.snapshots))
    return Work(items, 3 * items * each, 0, 0, 5e6 + kept, _CHECKPOINT_BYTES * parameters, loading)


def task_work(run: FinetuneRecipe, cost: Cost) -> Work:
    settings, size, source = run.settings, cost.size(run, run.store), run.store.source
    patches = 0 if settings.text_only else size.patches
    passes = cost.passes(run, size.tokens, patches)
    items, kept = 0, 1e6
    if run.seed is not None:
        items = settings.total_steps(size.texts(settings.train_splits)) * settings.batch_size
        kept += 4 * passes.parameters if cost.plan.site.keep_finetuned_weights else 0
    embedding, checkpoints = patches * passes.per_patch, _CHECKPOINT_BYTES * passes.parameters
    loaded = 0 if settings.text_only else items * source.pictures
    loading = loaded * seconds_to_load(run.images, settings.augment)
    if run.used_scorer == "dual":
        images = size.images(settings.splits) * (CLIP_FRAMES if source.kind == "clips" else 1)
        scoring = images * (passes.image + embedding) + size.texts(settings.splits) * passes.text
        training = 3 * items * (passes.text + passes.image + embedding)
        return Work(items, training, images, scoring, kept, checkpoints, loading)
    per_item = source.pictures * (passes.pair + embedding)
    scored = size.texts(settings.splits) * source.pictures
    if source.kind == "captions":
        per_item += settings.negatives * passes.pair
        most = settings.captions_per_image
        splits = [size.splits.get(split, (0, 0)) for split in settings.splits]
        galleries = [(n, min(texts, n * (most or texts))) for n, texts in splits]
        scored = sum(images * texts for images, texts in galleries)
        if run.rerank and not run.rerank.compare:
            scored = min(scored, run.rerank.k * sum(map(sum, galleries)))
    training, scoring = 3 * items * per_item, scored * (passes.scored_pair or passes.pair)
    may_halve = source.kind == "captions" and not run.rerank
    return Work(items, training, scored, scoring, kept, checkpoints, loading, may_halve)
