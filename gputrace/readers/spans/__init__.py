"""gputrace's own spans, as OTLP/JSON and as documents."""
