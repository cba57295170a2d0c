"""The criteria by which sources are told apart: `protocol` says what each one provides."""
