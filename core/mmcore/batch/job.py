"""What the two kinds of batch share: resuming, loading the model, and showing progress."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from mmcore.api.client import EngineClient
from mmcore.args import EngineArgs
from mmcore.batch.output import Output
from mmcore.batch.tables import Row, Table
from mmcore.batch.work_list import WorkList
from mmcore.errors import StartupError
from mmcore.inputs import heap

# Takes a row, and the share of its entry that it finishes. None is a row that was there already.
ReportRow = Callable[[Row | None, float], None]

_BAR = "{l_bar}{bar}| {n:.0f}/{total_fmt} [{elapsed}, {remaining} left, {rate_fmt}{postfix}]"
_LOG_SECONDS = 10  # between two bars, where they go to a file


class Job(Protocol):
    unit: str
    table: Table
    settings: dict[str, Any]

    def list_entries(self, work_list: WorkList) -> None:
        """It comes first, since the table and the settings may depend on what is found."""

    def mark_done(self, row: Row, work_list: WorkList) -> None: ...

    async def run(self, client: EngineClient, work_list: WorkList, report: ReportRow) -> None: ...


def run_job(job: Job, engine: EngineArgs, path: Path) -> None:
    model = os.path.realpath(engine.model) if os.path.exists(engine.model) else engine.model
    try:
        with closing(WorkList()) as work_list:
            job.list_entries(work_list)
            settings = {"model": model, "revision": engine.revision, **job.settings}
            with closing(Output(path, job.table, settings)) as output:
                output.resume(partial(job.mark_done, work_list=work_list))
                _run_unfinished(job, engine, work_list, output)
    except sqlite3.OperationalError as error:
        raise StartupError(
            f"The list of work cannot be kept in the temporary folder: {error}. Make room there, "
            f"or set TMPDIR."
        ) from None
    print(f"{path} has {output.rows:,} row(s), {output.errors:,} with an error.", file=sys.stderr)


def _run_unfinished(job: Job, engine: EngineArgs, work_list: WorkList, output: Output) -> None:
    if changed := work_list.first_changed():
        raise StartupError(
            f"{output.path} has a row for {changed!r} that was made with another prompt, request "
            f"or kept cell. Delete that row to have it done again, or choose another --output."
        )
    total, left = len(work_list), work_list.count_unfinished()
    if not left:
        return
    if output.rows:
        print(f"Resuming, with {left:,} of {total:,} {job.unit}s to go.", file=sys.stderr)
    heap.use_one_arena()
    client = EngineClient(engine)
    try:
        with tqdm(
            total=total,
            initial=total - left,
            unit=job.unit,
            bar_format=_BAR,
            smoothing=0,  # answers end in bursts
            miniters=0,
            mininterval=0.1 if sys.stderr.isatty() else _LOG_SECONDS,
        ) as bar:

            def report(row: Row | None, share: float) -> None:
                if row is None:
                    bar.initial += share  # it must not count towards the rate
                else:
                    output.append(row)
                    bar.set_postfix(rows=str(output.rows), errors=str(output.errors), refresh=False)
                bar.update(min(share, total - bar.n))

            asyncio.run(job.run(client, work_list, report))
    finally:
        client.shutdown()


def check_engine(client: EngineClient) -> None:
    """Ends the run if the engine cannot be restarted, rather than write error rows."""
    if client.failure:
        raise StartupError(f"{client.failure} The same command resumes.")
