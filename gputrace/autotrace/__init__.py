"""What `gputrace run` loads into the processes under it."""
