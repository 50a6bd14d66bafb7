"""A study that runs in seconds on a user's own table of captions and folder of images."""

import json

from helpers import STUDIES, encoded, noise_image

from maskmill.planning.plan import Plan
from maskmill.study.notebooks import SHIPPED

STUDY = f"""\
text: {{max_tokens: 12, tagger: en_core_web_sm}}
images: {{size: 32, patch: 16}}
model: {{width: 16, layers: 1, heads: 2, mlp_ratio: 2}}
pretrain: {{data: [mine], steps: 2, batch_size: 4, mlm_vocabulary: corpus}}
tasks:
  retrieval: {{data: mine, finetune: false}}
grid: {{strategies: [uniform], rates: [0.15]}}
compute: {{accelerator: cpu, group_finetunes: true, group_pretraining: true}}
notebooks: {json.dumps(dict.fromkeys(SHIPPED))}
"""
COUNT = 30


def paint(folder, number, seed=0):
    """Write one noise image and return its path. All have the same size in bytes."""
    (folder / "photos").mkdir(exist_ok=True)
    content = encoded(noise_image(8, 8, 1000 * seed + number), "BMP")
    path = folder / f"photos/{number:03}.bmp"
    path.write_bytes(content)
    return path


def declare(folder, keys="", path="captions.csv", images="photos"):
    """Write the study own.yaml. `keys` is YAML text with further keys for its data set."""
    dataset = f"datasets:\n  mine: {{path: {path}, images: {images}, {keys}}}\n"
    (folder / "own.yaml").write_text(dataset + STUDY)


def write_own(folder, text="a dog number {}"):
    """Write the images, their table and the study. The last six images are the test split."""
    rows = ["image,caption,split"]
    for n in range(COUNT):
        split = "test" if n >= 24 else "train"
        rows.append(f"{paint(folder, n).name},{text.format(n)},{split}")
    (folder / "captions.csv").write_text("\n".join(rows) + "\n")
    declare(folder)
    return folder


def own_plan(folder):
    config = {"study": folder / "own.yaml", "results": folder / "results", "data": folder / "data"}
    return Plan.from_config(config, STUDIES)
