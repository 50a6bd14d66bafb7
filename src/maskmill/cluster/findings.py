"""The results of checking a site, as `maskmill doctor` prints them."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check, such as "disk space", with a sentence for the user."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@dataclass(frozen=True)
class Verdict:
    """All findings about a site. The site has passed if none of them failed."""

    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "findings": [asdict(finding) for finding in self.findings]}

    def __str__(self) -> str:
        return "\n".join(f"{f.status:<8}{f.check:<14}{f.detail}" for f in self.findings)
