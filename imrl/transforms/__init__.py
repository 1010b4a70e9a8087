"""Transforms for an environment, or for a collector's `postproc`."""

from imrl.transforms.market import InformationMarket
from imrl.transforms.metrics import InformationMetrics, MetricLog

__all__ = ["InformationMarket", "InformationMetrics", "MetricLog"]
