"""The test cluster's GPUs are fake, so its jobs are sent to the CPU as they start."""

import sys

ON_CPU = {"cuda": "cpu", "--accelerator=cuda": "--accelerator=cpu"}
sys.argv[:] = [ON_CPU.get(word, word) for word in sys.argv]
