"""The data sets that a study can name. To add one, write its reader and list it here."""

from maskmill.data.sources import (
    daquar,
    flickr8k,
    karpathy,
    nlvr,
    scenes,
    shards,
    visual_genome,
    vqa,
)
from maskmill.data.sources.base import Source

SOURCES: dict[str, Source] = {
    "scenes": scenes.CAPTIONS,
    "scene_questions": scenes.QUESTIONS,
    "scene_pairs": scenes.PAIRS,
    "flickr8k": flickr8k.FLICKR8K,
    "flickr30k": karpathy.FLICKR30K,
    "coco": karpathy.COCO,
    "visual_genome": visual_genome.VISUAL_GENOME,
    "sbu": shards.SBU,
    "cc3m": shards.CC3M,
    "vqa2": vqa.VQA2,
    "daquar": daquar.DAQUAR,
    "nlvr2": nlvr.NLVR2,
    "nlvr": nlvr.NLVR,
}
