"""Stream-level processing: the public generators, mixing detection, lookahead and latency."""
