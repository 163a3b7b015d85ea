"""The pure core: documents, facts, the fold and decisions. No I/O and no async."""
