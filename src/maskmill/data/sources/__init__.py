"""The data sets that a study can name. To add one, write its reader and list it here."""

from maskmill.data.sources import (
    daquar,
    flickr8k,
    karpathy,
    msrvtt,
    nlvr,
    own,
    scenes,
    visual_genome,
    vqa,
    web,
    winoground,
)
from maskmill.data.sources.base import Source

SOURCES: dict[str, Source] = {
    **own.SOURCES,
    "scenes": scenes.CAPTIONS,
    "scene_questions": scenes.QUESTIONS,
    "scene_pairs": scenes.PAIRS,
    "scene_contrasts": scenes.CONTRASTS,
    "scene_clips": scenes.CLIPS,
    "flickr8k": flickr8k.FLICKR8K,
    "flickr30k": karpathy.FLICKR30K,
    "coco": karpathy.COCO,
    "visual_genome": visual_genome.VISUAL_GENOME,
    "sbu": web.SBU,
    "cc3m": web.CC3M,
    "cc12m": web.CC12M,
    "vqa2": vqa.VQA2,
    "daquar": daquar.DAQUAR,
    "nlvr2": nlvr.NLVR2,
    "nlvr": nlvr.NLVR,
    "winoground": winoground.WINOGROUND,
    "msrvtt": msrvtt.MSRVTT,
}
