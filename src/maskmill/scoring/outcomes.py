"""outcomes-SPLIT.parquet, which records how a model did on each query, without texts or images.

docs/outcomes.md describes the columns.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.files import atomic, check_stamp, stamp

Columns = dict[str, NDArray]  # by name, each with a value per query
Facts = dict[str, str | int | None]
_FACTS_KEY = b"maskmill"


@dataclass(frozen=True)
class Outcomes:
    """One run's outcomes on one split.

    table: a row per query. Its `kind` is "image" or "text" for what a retrieval query looks for,
        or else "question", "statement", "choice", "class" or "case".
    facts: the `data` kind and the `scorer`, the `store` and its `fingerprint`, and the `fold_size`.
    """

    table: pa.Table
    facts: Facts

    @classmethod
    def of(cls, by_kind: dict[str, Columns], facts: Facts) -> "Outcomes":
        """Stack each kind of query's columns into one table, with null where a kind lacks one."""
        tables = [
            pa.table({"kind": np.full(len(columns["image"]), kind)} | columns)
            for kind, columns in by_kind.items()
        ]
        table = pa.concat_tables(tables, promote_options="default")
        fields = [
            field.with_type(pa.int32()) if field.type == pa.int64() else field
            for field in table.schema
        ]
        return cls(table.cast(pa.schema(fields)), facts)

    def column(self, name: str) -> NDArray:
        return np.asarray(self.table[name])


def outcomes_path(run: Path, split: str) -> Path:
    return run / f"outcomes-{split}.parquet"


def outcome_files(run: Path) -> dict[str, Path]:
    """Return a run's files of outcomes by split.

    A run of the first release has none until it is rescored.
    """
    paths = sorted(run.glob(outcomes_path(run, "*").name))
    return {path.stem.removeprefix("outcomes-"): path for path in paths}


def write_table(path: Path, table: pa.Table, facts: dict[str, object]) -> None:
    """Write a Parquet file atomically, with `facts` and the format's version in its metadata."""
    stamped = table.replace_schema_metadata({_FACTS_KEY: json.dumps(stamp("outcomes") | facts)})
    # These columns count upwards, so they are smallest when stored as differences.
    counters = [name for name in ("query", "row") if name in table.column_names]
    with atomic(path) as partial:
        pq.write_table(
            stamped,
            partial,
            compression="zstd",
            write_statistics=False,
            write_page_checksum=True,
            use_dictionary=[name for name in table.column_names if name not in counters],
            column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
        )


def read_table(path: Path, fix: str) -> tuple[pa.Table, dict]:
    """Return the table and facts that `write_table` wrote. `fix` is the advice if it is damaged."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
    except (pa.ArrowException, OSError):
        raise InputError(f"{path}: this file is cut off or damaged. {fix}") from None
    facts = json.loads((table.schema.metadata or {}).get(_FACTS_KEY, "null"))
    return table.replace_schema_metadata(), check_stamp(facts, "outcomes", path)


def write_outcomes(path: Path, outcomes: Outcomes) -> None:
    write_table(path, outcomes.table, dict(outcomes.facts))


def read_outcomes(path: Path) -> Outcomes:
    fix = f"Restore it, or remove it and run `maskmill rescore {path.parent}`."
    return Outcomes(*read_table(path, fix))
