"""Perdure's side of every measurement, always with default settings unless a row says otherwise."""
