"""Checks of whether the installed torch can run on this machine's GPUs."""

import re
import shutil
import subprocess

import torch

_MIN_DRIVER = {12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's release notes
_OLDER_BUILD_ADVICE = "or install torch's CUDA 12.6 build with `./run setup cu126`"


def driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if nvidia-smi is missing or fails."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    process = subprocess.run(query, capture_output=True, text=True, check=False)
    version = re.match(r"\d+[.\d]*", process.stdout)
    return version[0] if version and not process.returncode else None


def driver_problem() -> str | None:
    """Return why CUDA cannot start and how to fix that, or None if CUDA works.

    torch's `device_count` is no test of this, since it also counts GPUs that CUDA cannot start on.
    """
    if torch.cuda.is_available():
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Run `./run setup`."
    driver = driver_version()
    if not driver:
        return "no NVIDIA driver answers on this machine. Check `nvidia-smi` there."
    min_driver = _MIN_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < min_driver:
        return (
            f"torch {torch.__version__} needs NVIDIA driver {min_driver} or later, and this "
            f"machine has {driver}. Have the driver updated, {_OLDER_BUILD_ADVICE}."
        )
    return f"CUDA does not start, though driver {driver} is there. Check CUDA_VISIBLE_DEVICES."


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code built for `architecture`, such as "sm_80", runs on this GPU.

    A binary (sm_) runs on later GPUs of the same major version, and PTX (compute_) on all later
    GPUs.
    """
    kind, _, number = architecture.partition("_")
    built = divmod(int(re.sub(r"\D", "", number)), 10)
    return built <= capability and (kind == "compute" or built[0] == capability[0])


def architecture_problem(index: int) -> str | None:
    """Return a message if torch has no kernels for GPU number `index`, and otherwise None."""
    capability = torch.cuda.get_device_capability(index)
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or any(_runs_on(each, capability) for each in architectures):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{capability[0]}{capability[1]}), only for {', '.join(architectures)}. Ask for "
        f"another GPU with gpu_type in the site file, {_OLDER_BUILD_ADVICE}."
    )
