"""What the full-size studies take from their papers."""

import stand_ins
import torch
from helpers import STUDIES, build_store, column

from maskmill.core.settings import TextSettings, from_plain
from maskmill.models.vilem.model import DualEncoder, VilemBlueprint
from maskmill.models.vilem.settings import EncoderSettings, ImageEncoderSettings, VilemSettings
from maskmill.planning.plan import Plan


def plan_of(study, folder, **more):
    return Plan.from_config({"study": study, "results": folder, **more}, STUDIES)


def test_paper_reads_pmi_literally_and_offers_the_other_reading(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: paper\ngrid: {strategies: [pmi, pmi+frequent]}")
    recipes = plan_of(tmp_path / "mine.yaml", tmp_path).recipes.values()
    assert [r.settings.min_count for r in recipes if r.cache_folder == "pmi"] == [1, 11]
    assert len(plan_of("paper", tmp_path).study.grid.strategies) == 5


def test_vilem_paper_reads_the_odd_blocks_and_769_000_phrases(tmp_path):
    run = plan_of("vilem-paper", tmp_path).runs[0]
    settings = from_plain(VilemSettings, run.family_settings)
    assert settings.depths == (1, 3, 5, 7, 9, 11)
    assert settings.raw_states
    assert run.stores[0].dataset.largest_regions == 769_000


def test_raw_states_are_the_blocks_own_outputs_and_reach_the_text_unmapped():
    image = ImageEncoderSettings(None, 8, 4, 2, size=32)
    text = EncoderSettings(None, 8, 4, 2)
    settings = VilemSettings(image, text, fusion_blocks="first", raw_states=True)
    model = (
        DualEncoder(VilemBlueprint(settings, TextSettings(), 9, edits=True)).initialise(0).eval()
    )
    outputs = []
    entering = []
    vit = model.image_encoder.vit
    for block in vit.blocks:
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    states = model.encode_images(torch.randint(255, (2, 32, 32, 3), dtype=torch.uint8))
    last = outputs[3][:, :1]
    expected = torch.cat([vit.norm(last), last, outputs[0][:, 1:], outputs[2][:, 1:]], dim=1)
    torch.testing.assert_close(states, expected)

    attention = model.bert.encoder.layer[0].attention
    attention.register_forward_pre_hook(lambda _, given: entering.append(given[0]))
    ids = torch.tensor([[1, 2], [3, 4]])
    present = torch.ones(2, 2, dtype=torch.bool)
    model.fuse_text(ids, present, states, local=False)
    torch.testing.assert_close(entering[0], model.bert.embeddings(ids) + last)


def test_visual_genome_keeps_the_longer_phrases_of_the_largest_regions(tmp_path):
    data = tmp_path / "data"
    stand_ins.paper(data)
    sides = {1: 100, 2: 10, 3: 10}  # Image 3 is one of COCO's val images.
    images = [
        {"image_id": n, "coco_id": n if n == 3 else None, "width": s, "height": s}
        for n, s in sides.items()
    ]
    phrases = {
        1: [
            ("a dog on grass", 20),
            ("A dog on grass ", 90),
            ("the sky", 100),
            ("a tiny far bird", 30),
        ],
        2: [("a man in red", 5), ("a hat of straw", 2)],
        3: [("a very large thing", 10)],
    }
    regions = [
        {
            "regions": [
                {"region_id": 10 * n + k, "image_id": n, "phrase": p, "width": s, "height": s}
                for k, (p, s) in enumerate(found)
            ]
        }
        for n, found in phrases.items()
    ]
    for name, content in (("image_data", images), ("region_descriptions", regions)):
        stand_ins.write_zip(data / f"visual_genome/{name}.json.zip", {f"{name}.json": content})
    store = build_store(tmp_path / "store", "visual_genome", data, largest_regions=2)
    assert column(store, "text", "train") == ["A dog on grass", "a man in red"]
    assert store.facts["skipped"]["phrases of smaller regions"] == 2
    assert store.facts["skipped"]["repeated phrases, and those under 4 words"] == 2
