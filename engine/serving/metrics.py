"""What /metrics shows."""

import math
from collections.abc import Mapping
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

Outcome = Literal["finished", "abandoned", "failed", "refused"]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests for a completion, by how they ended.", "outcome")
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)
        self.waiting = self._gauge("requests_waiting", "Requests in the queue.")
        self.running = self._gauge("requests_running", "Requests that have a sequence.")
        self._kept = self._gauge("kept_tokens", "Tokens that are kept for reuse, by where they lie.", "place")
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Tokens of the prompts that were read to the end."
        )
        self.cached_tokens = self._counter("cached_tokens", "Those of them that were reused.")
        self.prompt_seconds = self._counter("prompt_seconds", "Time for prompts and first tokens.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens generated.")
        self.drafted_tokens = self._counter("drafted_tokens", "Drafts checked, in requests that have ended.")
        self.accepted_tokens = self._counter("accepted_tokens", "Those of them that became tokens.")
        self.decode_seconds = self._counter("decode_seconds", "Time for the tokens after the first.")
        self._hits = self._counter("expert_hits", "Routed experts that were resident, in decoding.")
        self._misses = self._counter("expert_misses", "Routed experts that were not.")
        self._hit_rate = self._gauge("expert_hit_rate", "The share of hits since the start.")
        self._hit_rate.set(math.nan)
        self._all_hits = self._all_routed = 0

    def count_request(self, outcome: Outcome) -> None:
        self._requests.labels(outcome).inc()

    def show_kept(self, tokens: Mapping[str, int]) -> None:
        for place, count in tokens.items():
            self._kept.labels(place).set(count)

    def count_experts(self, hits: int, misses: int) -> None:
        self._hits.inc(hits)
        self._misses.inc(misses)
        self._all_hits += hits
        self._all_routed += hits + misses
        if self._all_routed:
            self._hit_rate.set(self._all_hits / self._all_routed)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"strata_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"strata_{name}", meaning, labels, registry=self.registry)
