"""The data that gputrace's parts exchange: the record, and the tables of attributes and metrics."""
