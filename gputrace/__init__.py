"""gputrace."""
