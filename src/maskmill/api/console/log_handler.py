"""The handler that prints Snakemake's log. Every `snakemake` imports it, so it imports little."""

import logging
import sys
from typing import TYPE_CHECKING, ClassVar

from snakemake_interface_logger_plugins.base import LogHandlerBase

if TYPE_CHECKING:
    from maskmill.api.console.narrator import Narrator


class LogHandler(LogHandlerBase):
    """Prints what the study's narrator lets through, in Snakemake's own format."""

    narrator: ClassVar["Narrator | None"] = None  # The Snakefile sets it, as it plans the study.
    writes_to_stream = True
    writes_to_file = False
    has_filter = False
    has_formatter = False
    needs_rulegraph = False

    def emit(self, record: logging.LogRecord) -> None:
        asked = self.common_settings
        wants_all = asked.verbose or asked.printshellcmds or asked.debug_dag or asked.dryrun
        if self.narrator and not self.narrator.shows(record, not wants_all, asked.dryrun):
            return
        text = self.format(record)
        if text and text != "None":  # Some events have no message.
            print(text, file=sys.stdout if asked.stdout else sys.stderr, flush=True)

    def close(self) -> None:
        """Snakemake calls this once the last record has been emitted."""
        if self.narrator:
            self.narrator.sum_up_failures()
        super().close()
