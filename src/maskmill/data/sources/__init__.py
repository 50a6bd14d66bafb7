"""The data sets that a study can name. To add one, write its reader and list it here."""

from maskmill.data.sources import coco, own, scenes, standalone, web
from maskmill.data.sources.base import Source

SOURCES: dict[str, Source] = {
    **own.SOURCES,
    "scenes": scenes.CAPTIONS,
    "scene_questions": scenes.QUESTIONS,
    "scene_pairs": scenes.PAIRS,
    "scene_contrasts": scenes.CONTRASTS,
    "scene_clips": scenes.CLIPS,
    "flickr8k": standalone.FLICKR8K,
    "flickr30k": coco.FLICKR30K,
    "coco": coco.COCO,
    "visual_genome": coco.VISUAL_GENOME,
    "sbu": web.SBU,
    "cc3m": web.CC3M,
    "cc12m": web.CC12M,
    "vqa2": coco.VQA2,
    "daquar": standalone.DAQUAR,
    "nlvr2": standalone.NLVR2,
    "nlvr": standalone.NLVR,
    "winoground": standalone.WINOGROUND,
    "msrvtt": standalone.MSRVTT,
}
