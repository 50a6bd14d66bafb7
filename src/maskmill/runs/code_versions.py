"""Were the runs of one table made by the same code?"""

from collections.abc import Mapping

from maskmill.runs.result import CodeVersion, RunResult

_COMPARED = ("torch", "pytorch-lightning", "numpy", "pillow")


def _described(code: CodeVersion | None) -> str:
    if not code:
        return "a release that did not record its code"
    at = f" at commit {code['commit'][:8]}" if code["commit"] else ""
    edits = " with edits" if code["dirty"] else ""
    return f"maskmill {code['version']}{at}{edits} (code {code['digest'][:8]})"


def code_versions(results: Mapping[str, RunResult]) -> dict[str, list[str]]:
    """Return the runs that each version of the code and its libraries had a part in."""
    made = {
        name: result["provenance"] for name, result in results.items() if "provenance" in result
    }
    varying = [p for p in _COMPARED if len({each["packages"].get(p) for each in made.values()}) > 1]
    labels: dict[str | None, str] = {}  # A commit that changed only other files is the same code.
    runs: dict[str, list[str]] = {}
    for name, each in made.items():
        libraries = "".join(f", {package} {each['packages'].get(package)}" for package in varying)
        for code in (*each.get("earlier_code", ()), each.get("code")):
            label = labels.setdefault(code["digest"] if code else None, _described(code))
            runs.setdefault(label + libraries, []).append(name)
    return runs


def mixed_code(versions: Mapping[str, list[str]]) -> str | None:
    """Return a caveat if there are several."""
    if len(versions) < 2:
        return None
    listed = "; ".join(
        f"{len(runs)} by {label}, such as {runs[0]}" for label, runs in versions.items()
    )
    return (
        f"These scores mix runs made by different code: {listed}. A difference between runs may "
        "come from that. facts.json lists them, and `maskmill redo` sets a run aside."
    )
