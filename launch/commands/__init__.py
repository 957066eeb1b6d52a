"""One file for each subcommand. Each has a `run` that takes the parsed arguments."""
