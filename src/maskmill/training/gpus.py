"""Whether the installed torch can run on this machine's GPUs."""

import re
import shutil
import subprocess

import torch

_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's release notes
_OLDER_BUILD = "or install torch's CUDA 12.6 build with `./run setup cu126`"


def driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    found = re.match(r"\d+[.\d]*", done.stdout)
    return found[0] if found and not done.returncode else None


def driver_problem() -> str | None:
    """torch's `device_count` would not tell: it counts GPUs that CUDA cannot start on."""
    if torch.cuda.is_available():
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Run `./run setup`."
    if not (driver := driver_version()):
        return "no NVIDIA driver answers on this machine. Check `nvidia-smi` there."
    least = _LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if int(driver.partition(".")[0]) < least:
        return (
            f"torch {torch.__version__} needs NVIDIA driver {least} or later, and this machine "
            f"has {driver}. Have the driver updated, {_OLDER_BUILD}."
        )
    return f"CUDA does not start, though driver {driver} is there. Check CUDA_VISIBLE_DEVICES."


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """A binary (sm_) runs on later GPUs of its major version, and PTX (compute_) on any later."""
    kind, _, number = architecture.partition("_")
    built = divmod(int(re.sub(r"\D", "", number)), 10)
    return built <= capability and (kind == "compute" or built[0] == capability[0])


def architecture_problem(index: int) -> str | None:
    capability, built = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if torch.version.hip or any(_runs_on(each, capability) for each in built):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{capability[0]}{capability[1]}), only for {', '.join(built)}. Ask for another GPU "
        f"with gpu_type in the site file, {_OLDER_BUILD}."
    )
