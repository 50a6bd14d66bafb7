"""The tests' GPUs are fake, so their jobs are sent to the CPU, or to stand-ins, as they start."""

import os
import sys

ON_CPU = {"cuda": "cpu", "--accelerator=cuda": "--accelerator=cpu"}

if set(os.environ.get("STAND_IN", "").split()) & set(sys.argv[1:2]):
    import stand_ins

    stand_ins.install()
else:
    sys.argv[:] = [ON_CPU.get(word, word) for word in sys.argv]
