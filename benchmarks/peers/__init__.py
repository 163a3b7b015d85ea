"""One module for each peer, imported only by the process that takes its sample."""
