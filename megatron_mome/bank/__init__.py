"""ExplicitLM's facts: how they are read from files, asked about, written, and joined by spans of text."""
