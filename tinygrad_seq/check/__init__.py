"""Checking a model: its gradients, its values over time, and where a NaN begins."""

from tinygrad_seq.check.anomaly import AnomalyError, detect_anomaly
from tinygrad_seq.check.checker import gradcheck
from tinygrad_seq.check.recording import Recording, record
from tinygrad_seq.check.report import Cause, GradcheckError, Report, Row

__all__ = [
    "AnomalyError",
    "Cause",
    "GradcheckError",
    "Recording",
    "Report",
    "Row",
    "detect_anomaly",
    "gradcheck",
    "record",
]
