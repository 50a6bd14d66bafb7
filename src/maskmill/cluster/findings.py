"""What the checks of a site found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        return all(each.status != "failed" for each in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "findings": [asdict(each) for each in self.findings]}

    def __str__(self) -> str:
        return "\n".join(f"{f.status:<8}{f.check:<14}{f.detail}" for f in self.findings)
