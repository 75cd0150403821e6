"""The inventory and the job file."""
