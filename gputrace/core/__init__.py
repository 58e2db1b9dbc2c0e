"""The span, and the state that capture writes and the pipeline reads."""
