"""Text to token shards, and the order in which a run reads them."""
