"""Triton Inference Server's trace files, and its OpenTelemetry spans."""
