"""The trainer that torchrun starts."""
