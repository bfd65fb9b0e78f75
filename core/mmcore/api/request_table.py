"""The frontend's one table of open requests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from mmcore.api.request_record import Choice, RequestRecord
from mmcore.api.stat_logger import StatLogger
from mmcore.engine.request import EngineOutput, Request
from mmcore.errors import InvalidRequest
from mmcore.tokenizing.base import Tokenizer


class RequestTable:
    """A record is here from `open` until its last choice ends. For one thread at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.stat_logger = StatLogger()
        self._tokenizer = tokenizer
        self._records: dict[str, RequestRecord] = {}
        # Two indexes of the records' unfinished choices.
        self._by_engine_request_id: dict[int, RequestRecord] = {}
        self._count_by_replica: Counter[int | None] = Counter()

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[RequestRecord]:
        return iter(list(self._records.values()))

    def open(
        self,
        request_id: str,
        text: str | None,
        requests: Sequence[Request],
        wake: Callable[[], None] = lambda: None,
    ) -> RequestRecord:
        if request_id in self._records:
            raise InvalidRequest(f"The request id {request_id!r} is in use. Choose another.")
        record = RequestRecord(request_id, text, requests, self._tokenizer, wake)
        self._records[request_id] = record
        self._by_engine_request_id |= dict.fromkeys(record.choices, record)
        self._count_by_replica[None] += len(requests)
        self.stat_logger.queued(record)
        return record

    def record_of(self, choice: Choice) -> RequestRecord:
        return self._by_engine_request_id[choice.request.id]

    def assign(self, choice: Choice, replica: int) -> None:
        self._count_by_replica[choice.replica] -= 1
        self._count_by_replica[replica] += 1
        choice.replica = replica

    def count_on(self, replica: int) -> int:
        return self._count_by_replica[replica]

    def choices_on(self, replica: int) -> list[Choice]:
        """The unfinished ones, oldest first."""
        return [c for record in self for c in record.unfinished() if c.replica == replica]

    def note_started(self, engine_request_ids: Iterable[int]) -> None:
        for engine_request_id in engine_request_ids:
            if record := self._by_engine_request_id.get(engine_request_id):
                self.stat_logger.started(record.choices[engine_request_id])

    def apply(self, outputs: Iterable[EngineOutput]) -> tuple[list[RequestRecord], list[Choice]]:
        """Returns the records that changed, and the choices that their engine must now drop."""
        changed: dict[RequestRecord, None] = {}
        to_drop: list[Choice] = []
        for output in outputs:
            if (record := self._by_engine_request_id.get(output.request_id)) is None:
                continue  # it ended here before the engine heard of that
            choice, error = record.choices[output.request_id], output.error
            before = len(choice.output.token_ids)
            try:
                record.apply(output)
            except Exception as cause:  # a plugin's tokenizer failed on this answer alone
                error = f"The answer could not be decoded: {cause!r}"
            if tokens := len(choice.output.token_ids) - before:
                self.stat_logger.generated(choice, tokens)
            if error:
                to_drop += self.end(record.request_id, "error", error)
            elif choice.output.finished():
                self._forget(record, [choice])
                to_drop += [] if output.finish_reason else [choice]
            changed[record] = None
        return list(changed), to_drop

    def end(self, request_id: str, reason: str, error: str | None = None) -> list[Choice]:
        """Returns the choices that their engines must now drop. An unknown id is ignored."""
        record = self._records.get(request_id)
        if record is None:
            return []
        ended = record.unfinished()
        record.end(reason, error)
        self._forget(record, ended)
        record.wake()
        return ended

    def _forget(self, record: RequestRecord, ended: Iterable[Choice]) -> None:
        for choice in ended:
            del self._by_engine_request_id[choice.request.id]
            self._count_by_replica[choice.replica] -= 1
        if record.finished:
            del self._records[record.request_id]
            self.stat_logger.finished(record)
