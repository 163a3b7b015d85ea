"""The single-writer store actor and its back ends."""
