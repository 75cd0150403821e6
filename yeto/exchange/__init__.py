"""What passes through the store: the journal, grants, samples, releases and heartbeats."""
