"""The training loop that pretraining and finetuning share. It runs on Lightning."""
