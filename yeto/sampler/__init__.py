"""The rollout worker, which turns grants into samples."""
