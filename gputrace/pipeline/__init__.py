"""What happens to a finished task, off the program's threads: statistics, sampling and delivery."""
