"""The FSDP2 trainer that torchrun starts."""
