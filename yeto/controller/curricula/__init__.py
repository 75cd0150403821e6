"""Which row each prompt takes. The choice is stored in the grant, so a replay needs no curriculum."""
