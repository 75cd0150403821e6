"""What runs where, decided without dialling a node."""
