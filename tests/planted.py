"""Scores with known effects, on the paper's grid."""

import itertools

import numpy as np
import pandas as pd

STRATEGIES = ("uniform", "whole_word", "noun_verb", "span", "pmi")
RATES = (0.15, 0.3, 0.45, 0.6, 0.75)
RECALLS = [f"{side}_r{k}" for side in ("image", "text") for k in (1, 5, 10)]
MEASURES = [("vqa", "accuracy"), ("nlvr2", "accuracy")]
MEASURES += itertools.product(("flickr30k", "coco"), RECALLS)
COLUMNS = ["strategy", "rate", "pretrain_seed", "finetune_seed", "task", "metric", "value"]


def grid(truth, seed=0, sd=0.03, pretraining=(1, 0), measures=MEASURES, rates=RATES, finetunes=3):
    """Return a table of scores that are 50 + truth(strategy, rate, task, metric) + noise.

    sd: the standard deviation between the finetuning seeds, of which there are `finetunes`.
    pretraining: the number of pretraining seeds, and the standard deviation between them.
    """
    pretrain_seeds, pretrain_sd = pretraining
    random = np.random.default_rng(seed)
    rows = []
    for cell in itertools.product(STRATEGIES, rates, range(pretrain_seeds), measures):
        strategy, rate, pretrain_seed, measure = cell
        mean = 50 + truth(strategy, rate, *measure) + random.normal(0, pretrain_sd)
        for finetune_seed, value in enumerate(random.normal(mean, sd, finetunes)):
            rows.append((strategy, rate, pretrain_seed, finetune_seed, *measure, value))
    return pd.DataFrame(rows, columns=COLUMNS).assign(split="test")


def gain(strategy, task, metric):
    """Uniform gains 2 more than the rest on VQA and text retrieval, and 0.2 more elsewhere."""
    lead = 2 if task == "vqa" or metric.startswith("text") else 0.2
    return 3 + lead if strategy == "uniform" else 3


def story(strategy, rate, task, metric):
    """Scores rise to 0.6 and fall after it. Uniform starts level with the middle of the others."""
    start = {"uniform": 0, "whole_word": -0.1, "noun_verb": -0.05, "span": 0.05, "pmi": 0.1}
    rise = {0.15: 0, 0.3: 0.5, 0.45: 0.8, 0.6: 1, 0.75: 0.7}[rate]
    return start[strategy] * (1 - rise) + rise * gain(strategy, task, metric)
