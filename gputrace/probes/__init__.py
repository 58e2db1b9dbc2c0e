"""The sources of causes that are not tasks: the watchdog, collections and compilers."""
