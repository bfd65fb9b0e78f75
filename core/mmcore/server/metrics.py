"""/metrics. All figures are kept in the frontend process, so they outlive any engine."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from mmcore.api.client import EngineClient
from mmcore.processes.replica import Replica
from mmcore.server.request_metrics import LABELS, RequestMetrics

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_UNCOUNTED = {"/metrics", "/health", "/load", "/version"}


class Metrics(Collector):
    media_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, client: EngineClient, model: str) -> None:
        self._pool, self._requests, self._model = client.pool, client.dispatcher.requests, model
        self._capacity = client.frontend.worker_info.capacity
        self._registry = CollectorRegistry()
        self._requests.stat_logger = RequestMetrics(
            self._registry, model, len(self._pool.replicas), self._capacity.context
        )
        self._responses = Counter(
            "http_requests", "Responses.", ["handler", "method", "status"], registry=self._registry
        )
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_response(self, scope: Scope, status: int) -> None:
        """No label takes its value from the client, who could make series without end."""
        handler = getattr(scope.get("route"), "path", "none")
        if handler not in _UNCOUNTED:
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._responses.labels(handler, method, f"{status // 100}xx").inc()

    def collect(self) -> Iterator[Metric]:
        readings = [self._read(replica) for replica in self._pool.replicas]
        for name, (_, meaning) in readings[0].items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, meaning, labels=LABELS)
            for number, reading in enumerate(readings):
                family.add_metric([self._model, str(number)], reading[name][0])
            yield family
        cache = GaugeMetricFamily(
            "vllm:cache_config_info",
            "The KV cache's size.",
            labels=["engine", "block_size", "num_gpu_blocks"],
        )
        for replica in self._pool.replicas:
            labels = replica.number, self._capacity.block_size, self._blocks(replica)
            cache.add_metric([*map(str, labels)], 1)
        yield cache
        yield self._accepted_by_position()

    def _accepted_by_position(self) -> Metric:
        family = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted tokens, by their position in the draft.",
            labels=[*LABELS, "position"],
        )
        for replica in self._pool.replicas:
            accepted = replica.counters.accepted_by_position
            for place in range(self._capacity.most_drafts):
                family.add_metric([self._model, str(replica.number), str(place)], accepted[place])
        return family

    def _blocks(self, replica: Replica) -> int:
        return (replica.worker_info.capacity if replica.worker_info else self._capacity).blocks

    def _read(self, replica: Replica) -> dict[str, tuple[float, str]]:
        load, counters, held = (
            replica.load,
            replica.counters,
            self._requests.count_on(replica.number),
        )
        running = min(load.running, held)  # the frontend is the first to know of a stop string
        usage = load.kv_blocks / self._blocks(replica) if held else 0
        return {
            "vllm:num_requests_running": (running, "Requests in the latest step."),
            "vllm:num_requests_waiting": (held - running, "Requests that wait for their turn."),
            "vllm:kv_cache_usage_perc": (usage, "The share of the KV cache in use, from 0 to 1."),
            "vllm:num_preemptions_total": (
                counters.preemptions,
                "Requests that gave their blocks up.",
            ),
            "vllm:spec_decode_num_drafts_total": (
                counters.drafts,
                "Steps of one request that had drafts.",
            ),
            "vllm:spec_decode_num_draft_tokens_total": (counters.draft_tokens, "Tokens drafted."),
            "vllm:spec_decode_num_accepted_tokens_total": (
                counters.accepted_tokens,
                "Drafted tokens that were accepted.",
            ),
            "mmcore:encoder_seconds_total": (
                counters.encoder_seconds,
                "Time in the vision encoder.",
            ),
            "mmcore:piece_cache_queries_total": (counters.piece_queries, "Image pieces needed."),
            "mmcore:piece_cache_hits_total": (counters.piece_hits, "Those not encoded again."),
            "mmcore:engine_restarts_total": (replica.restarts, "Restarts of the engine."),
            "mmcore:engine_up": (replica.serving, "1 while the engine is serving."),
        }
