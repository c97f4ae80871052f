"""graphile-worker, behind a gate."""

from pathlib import Path

from drydock.gate.target import GatedTarget


class GraphileWorkerTarget(GatedTarget, described_in=Path(__file__).with_name("target.yaml")): ...
