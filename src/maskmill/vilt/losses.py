"""Training losses. Each is a micro-batch's share of its optimiser step's loss, so they add up."""

from torch import Tensor
from torch.nn import functional as F

from maskmill.data.finetune_batches import FinetuneBatch
from maskmill.data.pretrain_batches import PretrainBatch
from maskmill.vilt.alignment import alignment_distance
from maskmill.vilt.kernels import to_board
from maskmill.vilt.model import Vilt


def pretraining_losses(
    model: Vilt, batch: PretrainBatch, alignment_weight: float
) -> dict[str, Tensor]:
    pairs, examples = batch.inputs.pairs, len(batch.matches)
    states = model(batch.inputs, batch.read)
    masked, clean = states.split([len(batch.labels), len(states) - len(batch.labels)])

    # With nothing selected this is 0, and still reaches the head's parameters, as DDP needs.
    logits, classes = model.mlm_score(masked).float(), model.mlm_score.class_of[batch.labels]
    mlm = F.cross_entropy(logits, classes, reduction="sum") / max(1, batch.step_selected)

    occupied, before = pairs.occupied[-examples:], pairs.occupied[:-examples].numel()
    board = clean[:, None]
    if len(clean) > examples:
        board = to_board(clean, pairs.slots[-len(clean) :] - before, occupied)
    match_logits = model.itm_score["fc"](model.pool(board[:, 0])).float()
    itm = F.cross_entropy(match_logits, batch.matches, reduction="sum") / batch.step_examples
    right = (match_logits.argmax(dim=1) == batch.matches).sum() / batch.step_examples
    losses = {"loss": mlm + itm, "mlm": mlm, "itm": itm, "itm_accuracy": 100 * right}

    if alignment_weight:
        width = pairs.text_width
        # A text column holds a word if the next one is occupied too, which leaves out [SEP].
        words, patches = occupied[:, 2:width], occupied[:, width + 1 :]
        distance = alignment_distance(
            board[:, 1 : width - 1], board[:, width + 1 :], words, patches
        )
        losses["alignment"] = (distance * (2 * batch.matches - 1)).sum() / batch.step_examples
        losses["loss"] = losses["loss"] + alignment_weight * losses["alignment"]
    return losses


def finetuning_losses(model: Vilt, batch: FinetuneBatch) -> dict[str, Tensor]:
    heads = model.blueprint.heads
    if heads.rank:
        logits = model.match_scores(model.pooled(batch.inputs)).view(len(batch.targets), -1)
    else:
        logits = model.class_logits(batch.inputs)
    loss = F.binary_cross_entropy_with_logits if heads.answers else F.cross_entropy
    return {"loss": loss(logits.float(), batch.targets, reduction="sum") / batch.step_examples}


def pretraining_flops(model: Vilt, batch: PretrainBatch) -> float:
    return model.flops(batch.inputs, len(batch.read), len(batch.labels))


def finetuning_flops(model: Vilt, batch: FinetuneBatch) -> float:
    return model.flops(batch.inputs, len(batch.inputs.pairs.starts))
