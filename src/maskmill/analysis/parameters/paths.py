"""Find a study's files, given its name, its folder or any file in that folder."""

from pathlib import Path

from maskmill.analysis.parameters.values import match_name, normalise_name, parse_names, parse_path
from maskmill.analysis.scores import study_of
from maskmill.core.errors import InputError, suggest
from maskmill.data.readers.archives import is_image

SCORES_FILE = "scores.csv"
DATA_FILE = "data.json"
# Each of these files stands for the study whose folder holds it.
_STUDY_FILES = (
    SCORES_FILE,
    DATA_FILE,
    "study.json",
    "facts.json",
    "outcomes.parquet",
    "report.html",
)
# A notebook's default may name these studies before anyone has run them.
_DEFAULTS = ("demo", "quickstart")


def _workspace() -> Path:
    """Return the folder that holds results/, relative to the working directory.

    A notebook runs in the workspace itself, in notebooks/, or in results/STUDY/notebooks.
    """
    for folder in (Path(), Path(".."), Path("../../..")):
        if (folder / "results").is_dir():
            return folder
    return Path()


def _folders_by_study() -> dict[str, list[Path]]:
    """Map each study's name to its folders, with the user's own results before the reference.

    A study is known by the name of its folder, and by the name in its study.json.
    """
    results = _workspace() / "results"
    folders = [
        folder
        for folder in (*sorted(results.glob("*")), *sorted(results.glob("reference/*")))
        if (folder / SCORES_FILE).is_file() or (folder / DATA_FILE).is_file()
    ]
    by_name: dict[str, list[Path]] = {}
    for folder in folders:
        by_name.setdefault(folder.name, []).append(folder)
    for folder in folders:
        name = study_of(folder / SCORES_FILE).get("name", folder.name)
        if name != folder.name:
            by_name.setdefault(name, []).append(folder)
    return by_name


def _study_file(path: Path, filename: str) -> Path:
    """Return the study's `filename`, given the study's folder or one of its files.

    A file with another name, such as my_scores.csv, is returned as it is.
    """
    if path.name in _STUDY_FILES:
        return path.with_name(filename)
    if path.is_file() or (path.suffix == Path(filename).suffix and not path.is_dir()):
        return path
    return path / filename


def _first_file(paths: list[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _search(typed: Path, filename: str, parameter: str, missing_ok: bool) -> Path | None:
    """Try `typed` as a path, and then as a study's name. Return None if it is neither."""
    candidates = [_study_file(typed, filename)]
    if ".." not in typed.parts:
        candidates.append(_study_file(_workspace() / typed, filename))
    if found := _first_file(candidates):
        return found

    folders = _folders_by_study()
    folder_name = candidates[0].parent.name
    name = match_name(folder_name, list(folders), parameter, labels={})
    if name and len(typed.parts) == 1:
        candidates = [folder / filename for folder in folders[name]]
        if candidates[0].with_name("study.json").exists():  # Our reference must not stand in.
            del candidates[1:]
        if found := _first_file(candidates):
            return found

    if not missing_ok:
        return None
    if len(typed.parts) > 1 or typed.name in _STUDY_FILES:
        for candidate in candidates:
            if candidate.parent.is_dir():
                return candidate
    if name or normalise_name(folder_name) in _DEFAULTS:
        return candidates[0]
    return None


def _find_file(study: object, filename: str, parameter: str, missing_ok: bool) -> Path:
    if isinstance(study, list | tuple) and len(study) == 1:
        study = study[0]
    if isinstance(study, str | Path) and str(study).strip():
        typed = parse_path(study, parameter)
        typed = Path(typed.stem) if typed.suffix == ".yaml" else typed
        if found := _search(typed, filename, parameter, missing_ok):
            return found
        if not missing_ok and (begun := _search(typed, "study.json", parameter, False)):
            raise InputError(
                f"{parameter}: {begun.parent} has no {filename} yet. The notebook `curves` shows "
                "its runs so far, and the target `partial` scores those that have finished."
            )
    valid = [
        name
        for name, folders in _folders_by_study().items()
        if missing_ok or any((folder / filename).is_file() for folder in folders)
    ]
    raise InputError(
        f"{parameter}: no {filename} was found for {str(study)!r}. Give the name, folder or file "
        f"of a study that has been run. {suggest(study, sorted(valid))}"
    )


def find_scores(study: object, parameter: str = "scores_path", missing_ok: bool = False) -> Path:
    """Return the path of a study's scores, given its name, its folder or one of its files.

    A name is looked up in results/ and then in results/reference/. With `missing_ok`, a known
    study that has no scores yet gives a path that does not exist.
    """
    return _find_file(study, SCORES_FILE, parameter, missing_ok)


def find_images(typed: object, parameter: str = "image_paths") -> list[Path]:
    """Return the image files among these paths, and in those that are folders."""
    is_one = isinstance(typed, str | Path) and typed and parse_path(typed, parameter).exists()
    images = []
    for path in (parse_path(name, parameter) for name in parse_names([typed] if is_one else typed)):
        inside = sorted(each for each in path.glob("[!.]*") if is_image(each.name))
        if not (inside or path.is_file()):
            raise InputError(
                f"{parameter}: there is no image at {path.absolute()}. Check the path."
            )
        images += inside or [path]
    return list(dict.fromkeys(images))


def find_data(study: object, parameter: str = "data_path") -> Path:
    """Return the path of a study's data.json, given what `find_scores` takes.

    For a known study whose data is not prepared, the path does not exist.
    """
    path = _find_file(study, DATA_FILE, parameter, missing_ok=True)
    if path.is_file():
        return path
    # A copy of the results, such as the reference, uses the data of the study that made it.
    if name := study_of(path).get("name"):
        original = _workspace() / "results" / name / DATA_FILE
        if original.is_file():
            return original
    return path
