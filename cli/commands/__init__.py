"""The subcommands. Each is the `command` of the module with its name."""
