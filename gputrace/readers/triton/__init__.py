"""Triton Inference TritonServer's trace files, and its OpenTelemetry spans."""
