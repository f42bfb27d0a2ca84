"""What each subcommand of `kiln` does. `command.py` has their arguments."""
