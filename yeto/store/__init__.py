"""Bytes under keys, on a file system, S3 or OSS."""
