"""The delivery of records to each destination, and the accounting of those that are lost."""
