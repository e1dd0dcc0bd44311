"""Spans, metrics and log records. With no OpenTelemetry SDK set up, the first two are idle."""

from toolrail.telemetry.logs import JsonFormatter

__all__ = ["JsonFormatter"]
