"""`/metrics`, in Prometheus's format."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = Counter(
            "ofu_requests", "Requests answered.", ["route", "status"], registry=self.registry
        )
        self._seconds = Histogram(
            "ofu_request_seconds", "Time to answer, the wait included.", ["route"], registry=self.registry
        )

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self, statuses: Mapping[str, Mapping[str, Any]], queued: int, failed_checkpoints: int) -> bytes:
        now = CollectorRegistry()
        now.register(_Snapshot(statuses, queued, failed_checkpoints))
        return generate_latest(self.registry) + generate_latest(now)


class Measured:
    """Counts each request under its route's pattern, so that no client can add series without end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = 500, time.perf_counter()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting_status)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                self.metrics.count(route, status, time.perf_counter() - start)


class _Snapshot(Collector):
    def __init__(
        self, statuses: Mapping[str, Mapping[str, Any]], queued: int, failed_checkpoints: int
    ) -> None:
        self.statuses, self.queued, self.failed_checkpoints = statuses, queued, failed_checkpoints

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("ofu_streams", "Streams that this server owns.", len(self.statuses))
        yield GaugeMetricFamily("ofu_queue_length", "Requests in the queue.", self.queued)
        yield CounterMetricFamily("ofu_failed_checkpoints", "Saves that failed.", self.failed_checkpoints)
        images = CounterMetricFamily("ofu_images", "Images since the stream began.", labels=["stream"])
        gauges: dict[str, GaugeMetricFamily] = {}
        for name, status in self.statuses.items():
            images.add_metric([name], status["images"])
            for signal, value in status["signals"].items():
                if signal not in gauges:
                    key = re.sub(r"\W", "_", f"ofu_{signal}", flags=re.ASCII)
                    gauges[signal] = GaugeMetricFamily(key, f"The signal {signal}.", labels=["stream"])
                gauges[signal].add_metric([name], value)
        yield images
        yield from gauges.values()
