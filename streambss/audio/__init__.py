"""Audio signal processing that does not depend on a room model."""
