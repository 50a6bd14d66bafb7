"""Checking whether all the runs in one table of scores were made by the same code."""

from collections.abc import Mapping

from maskmill.core.result import CodeVersion, RunResult

_COMPARED_PACKAGES = ("torch", "numpy", "pillow")


def _describe(code: CodeVersion | None) -> str:
    if not code:
        return "a release that did not record its code"
    commit = f" at commit {code['commit'][:8]}" if code["commit"] else ""
    edits = " with edits" if code["dirty"] else ""
    return f"maskmill {code['version']}{commit}{edits} (code {code['digest'][:8]})"


def code_versions(results: Mapping[str, RunResult]) -> dict[str, list[str]]:
    """Return the names of the runs that each version of the code worked on, by its description.

    A description also names the version of each library that differs between the runs. A run that
    was resumed with other code or libraries is listed under every version that worked on it.
    """
    attempts: list[tuple[str, CodeVersion | None, dict[str, str]]] = []  # run, code, libraries
    for name, result in results.items():
        if provenance := result.get("provenance"):
            last_libraries = provenance["packages"]
            for earlier in provenance.get("earlier_code", ()):
                attempts.append((name, earlier, earlier.get("packages", last_libraries)))
            attempts.append((name, provenance.get("code"), last_libraries))
    varying = [
        package
        for package in _COMPARED_PACKAGES
        if len({installed.get(package) for _, _, installed in attempts}) > 1
    ]
    # Labels are keyed by digest, so a commit that changed only other files is the same code.
    labels: dict[str | None, str] = {}
    runs: dict[str, list[str]] = {}
    for name, code, installed in attempts:
        label = labels.setdefault(code["digest"] if code else None, _describe(code))
        libraries = "".join(f", {package} {installed.get(package)}" for package in varying)
        listed = runs.setdefault(label + libraries, [])
        if name not in listed:
            listed.append(name)
    return runs


def mixed_code(versions: Mapping[str, list[str]]) -> str | None:
    """Return a caveat if `code_versions` found more than one version, and otherwise None."""
    if len(versions) < 2:
        return None
    listed = "; ".join(
        f"{len(runs)} by {label}, such as {runs[0]}" for label, runs in versions.items()
    )
    return (
        f"These scores mix runs made by different code: {listed}. A contrast whose sides differ "
        "in that says so. To train a run again, use maskmill redo."
    )
