"""Whether the installed torch can run on this machine's GPUs, and how much of one it takes."""

import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version

import torch

from maskmill.core.workspace import setup_command

_MIN_DRIVER = {12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's release notes
_CONTEXT_BYTES = 1e9  # what CUDA itself takes in each process, outside torch's allocator
_HEADROOM = 1.25  # for the allocator's gaps, and for a later batch with longer texts


def _install_command(build: str) -> str:
    """Return the command that installs a build of torch, "default" or "cu126", where we run."""
    if setup := setup_command():
        return f"{setup} {build}"
    tag = "" if build == "default" else f"+{build}"
    # With two equals signs, pip would keep any build of the same version.
    pins = [f"{name}==={version(name).partition('+')[0]}{tag}" for name in ("torch", "torchvision")]
    index = [f"--extra-index-url=https://download.pytorch.org/whl/{build}"] if tag else []
    return shlex.join([sys.executable, "-m", "pip", "install", *pins, *index])


def _other_build_advice() -> str:
    """Return the end of a sentence that names the other build of torch, and how to get it."""
    build, cuda = ("default", "13") if str(torch.version.cuda) < "13" else ("cu126", "12.6")
    return f"or install torch's CUDA {cuda} build with `{_install_command(build)}`."


def driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if nvidia-smi is missing or fails."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    process = subprocess.run(query, capture_output=True, text=True, check=False)
    number = re.match(r"\d+[.\d]*", process.stdout)
    return number[0] if number and not process.returncode else None


def driver_problem() -> str | None:
    """Return why CUDA cannot start and how to fix that, or None if CUDA works.

    torch's `device_count` is no test of this, since it also counts GPUs that CUDA cannot start on.
    """
    if torch.cuda.is_available():
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} has no CUDA. Run `{_install_command('default')}`."
    driver = driver_version()
    if not driver:
        return "no NVIDIA driver answers on this machine. Check `nvidia-smi` there."
    min_driver = _MIN_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < min_driver:
        other_build = f", {_other_build_advice()}" if min_driver > _MIN_DRIVER[12] else "."
        return (
            f"torch {torch.__version__} needs NVIDIA driver {min_driver} or later, and this "
            f"machine has {driver}. Have the driver updated{other_build}"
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
        f"another GPU with gpu_type in the site file, {_other_build_advice()}"
    )


def limit_memory(runs: int) -> None:
    """Keep this process to 1 / `runs` of its GPU, so that it fails and not its neighbours."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(max(0.0, 1 / runs - _CONTEXT_BYTES / total), 0)


def memory_needed() -> tuple[str, float]:
    """Return the model of this process's GPU, and the part of its memory needed so far."""
    gpu = torch.cuda.get_device_properties(0)
    needed = _HEADROOM * torch.cuda.max_memory_allocated(0) + _CONTEXT_BYTES
    return gpu.name, needed / gpu.total_memory


def has_run_out() -> bool:
    """Return whether an allocation has failed in this process, even if that error was caught."""
    return torch.cuda.memory_stats(0).get("num_ooms", 0) > 0
