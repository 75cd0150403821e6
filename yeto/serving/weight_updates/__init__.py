"""The ways in which a running engine gets a new release's weights."""
