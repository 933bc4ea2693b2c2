"""`kcv-train report`."""

from typing import Any

from kcv_train.cli import output
from kcv_train.cli.command import Command
from kcv_train.cli.flags import Flag


def _report(given: dict[str, Any], *runs: str) -> int:
    from kcv_train.reporting import reporter

    output.write([reporter.write(runs, given.get("output"), cpu_if_running=True)])
    return 0


COMMAND = Command(
    "report RUN...",
    "Write a run's report, finished or not; of several runs, a comparison.",
    {
        "output": Flag(
            "An .html file or a folder; report.html in the run's folder, or comparison.html here."
        )
    },
    _report,
)
