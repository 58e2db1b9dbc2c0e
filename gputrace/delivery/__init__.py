"""Getting records accepted by each destination, and accounting for those that are not."""
