"""Which patches the image strategies hide."""

import base64
import io
import re

import numpy as np
import pytest
from helpers import noise_image
from PIL import Image

from maskmill import analysis
from maskmill.core.errors import InputError
from maskmill.core.plugins import find_plugin
from maskmill.core.settings import ImageSettings
from maskmill.data.images.patches import to_patches
from maskmill.masking import Draws
from maskmill.masking.patches import IMAGE_STRATEGIES, cut, select_patches
from maskmill.masking.trial import try_image_strategy


def masks(strategy, rate, grid=(14, 14), count=2000):
    images = [np.zeros((*grid, 1))] * count
    return np.array(select_patches(images, strategy, rate, Draws.keyed(0, 0, np.arange(count))))


@pytest.mark.parametrize("strategy", IMAGE_STRATEGIES)
def test_every_image_hides_its_share_and_keeps_a_patch(strategy):
    assert set(masks(strategy, 0.75, count=200).sum(axis=(1, 2))) == {147}
    few = masks(strategy, 0.1, (2, 3)).sum(axis=(1, 2))  # 0.6 patches
    assert set(few) == {0, 1}
    assert few.mean() == pytest.approx(0.6, abs=0.04)
    assert set(masks(strategy, 0.99, (2, 2), 200).sum(axis=(1, 2))) == {3}


def test_random_patches_are_independent_and_a_block_s_lie_together():
    def hidden_beside_hidden(hidden):
        return (hidden[:, :, 1:] & hidden[:, :, :-1]).mean() / hidden.mean()

    random, block = masks("random", 0.4), masks("block", 0.4)
    assert random.mean(axis=0) == pytest.approx(0.4, abs=0.05)
    assert hidden_beside_hidden(random) == pytest.approx(0.4, abs=0.01)
    assert hidden_beside_hidden(block) > 0.8
    assert block.mean(axis=0).min() > 0.1  # Even a corner is sometimes hidden.


def own(folder, body):
    code = f"import numpy as np\ndef hide(patches, rate, draws):\n    return {body}\n"
    (folder / "hiding.py").write_text(code)
    return find_plugin("hiding:hide", [folder])


@pytest.mark.parametrize("strategy", [*IMAGE_STRATEGIES, "patches[..., 0] > patches.mean()"])
def test_a_mask_does_not_depend_on_the_rest_of_the_batch(tmp_path, strategy):
    strategy = strategy if strategy in IMAGE_STRATEGIES else own(tmp_path, strategy)
    random = np.random.default_rng(0)
    images = [n * random.random((3, 3 + n % 2, 2)) for n in range(1, 7)]
    draws = Draws.keyed(0, 0, np.arange(6))
    together = select_patches(images, strategy, 0.5, draws)
    for n, image in enumerate(images):
        (alone,) = select_patches([image], strategy, 0.5, draws[n : n + 1])
        np.testing.assert_array_equal(alone, together[n])
        assert alone.any()


def test_a_square_is_cut_into_the_patches_that_other_families_get():
    image = noise_image(32, 32)
    np.testing.assert_array_equal(cut(np.array(image), 8), to_patches(image, ImageSettings(32, 8)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("patches[..., 0]", r"returned uint8 of shape \(1, 4, 4\). Return booleans"),
        ("patches[0, ..., 0] > 9", r"which here is \(1, 4, 4\)"),
        ("patches.size()", "line 3: hiding:hide raised TypeError"),
        ("np.random.random(patches.shape[:3]) < rate", "Take random numbers from `draws`"),
    ],
)
def test_a_fault_of_a_user_s_strategy_is_named(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        try_image_strategy(own(tmp_path, body), 0.5, [np.zeros((4, 4, 3), np.uint8)] * 4)


def test_the_playground_greys_the_patches_that_training_hides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own(tmp_path, "patches[..., 0] > 200")
    page = analysis.Playground(image_strategies="hiding:hide").image_html(0.25)
    shown = [Image.open(io.BytesIO(base64.b64decode(x))) for x in re.findall(',(.*?)" alt', page)]
    grey = [(cut(np.array(image), 16) == 128).all(axis=2) for image in shown]
    np.testing.assert_array_equal(grey[1], masks("block", 0.25, count=1)[0])
    assert f"hiding:hide: {grey[2].mean():.0%} hidden" in page
    with pytest.raises(InputError, match=r"hiding\.py: not a readable image"):
        analysis.Playground(image="hiding.py")
