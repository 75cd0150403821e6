"""What runs where, decided without contacting a node."""
