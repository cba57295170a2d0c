"""The `streambss` command: flags, progress and messages."""
