"""The service's Prometheus metrics. No label value comes from a request."""

import collections
import math
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from chainlift.policy.online import Decision
from chainlift.serving.ledger import SpendLedger

_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2)  # of latency, in seconds


class Metrics:
    def __init__(self, ledger: SpendLedger | None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if ledger:
            registry.register(_LedgerCollector(ledger))
        self.requests = Counter("chainlift_requests", "Requests answered.", ["path", "status"], registry=registry)
        self.latency = Histogram(
            "chainlift_request_seconds", "Time to answer a request.", ["path"], buckets=_BUCKETS, registry=registry
        )
        self.rows = Counter("chainlift_rows", "Rows scored or decided.", ["path"], registry=registry)
        self._decisions = Counter(
            "chainlift_decisions", "New keys given each arm.", ["arm", "group"], registry=registry
        )
        self._spend = Counter("chainlift_expected_spend", "The expected cost of the arms given.", registry=registry)

    def count_decisions(self, decisions: Sequence[Decision]) -> None:
        for labels, count in collections.Counter((decision.arm, decision.group) for decision in decisions).items():
            self._decisions.labels(*labels).inc(count)
        self._spend.inc(sum(decision.charge for decision in decisions))


class _LedgerCollector:
    """Gauges for the whole campaign, over all processes and restarts, read from the ledger at each scrape."""

    def __init__(self, ledger: SpendLedger) -> None:
        self.ledger = ledger

    def collect(self) -> Iterator[GaugeMetricFamily]:
        plan, usage = self.ledger.plan, self.ledger.read_usage()
        yield GaugeMetricFamily("chainlift_budget_spent", "The campaign's expected spend.", round(usage.spend, 6))
        if math.isfinite(plan.budget):
            remaining = round(plan.budget - usage.spend, 6) + 0.0  # adding 0.0 turns -0.0 into 0.0
            yield GaugeMetricFamily("chainlift_budget_remaining", "The budget less the expected spend.", remaining)
        key_counts = GaugeMetricFamily("chainlift_arm_keys", "The campaign's keys in each arm.", labels=["arm"])
        cap_remaining = GaugeMetricFamily("chainlift_cap_remaining", "Each cap less its arm's keys.", labels=["arm"])
        for arm in plan.arms:
            key_counts.add_metric([arm], usage.key_counts.get(arm, 0))
        for arm, cap in plan.caps.items():
            cap_remaining.add_metric([arm], cap - usage.key_counts.get(arm, 0))
        yield from (key_counts, cap_remaining)
