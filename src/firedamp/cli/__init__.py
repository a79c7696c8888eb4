"""The command line: its commands, grouped as `--help` lists them, and no logic."""
