"""The actors that drive runs, and what they do to the world outside."""
