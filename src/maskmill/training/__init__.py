"""The training loop that pretraining and finetuning share."""
