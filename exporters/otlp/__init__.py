"""The OTLP destinations, over HTTP and gRPC."""
