"""A loss of your own: can the model tell a caption from its own words in another order?"""

import numpy as np
from torch import nn
from torch.nn import functional as F

from maskmill.objectives import View


class WordOrder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(width, 2)

    def views(self, step, draws):
        is_word, columns = step.captions.maskable, np.arange(step.token_ids.shape[1])
        shuffled = draws.uniform("shuffle", 1) < 0.5
        # Words get random places between [CLS] and [SEP], which keep theirs.
        places = np.where(is_word & shuffled, draws.uniform("order", len(columns)), columns)
        token_ids = np.take_along_axis(step.token_ids, places.argsort(axis=1), axis=1)
        return [View("order", token_ids, step.images, targets=shuffled[:, 0].astype(np.int64))]

    def count(self, step):
        return step.size

    def loss(self, outputs, batch):
        seen = outputs["order"]
        return F.cross_entropy(self.head(seen.states), seen.targets, reduction="sum")
