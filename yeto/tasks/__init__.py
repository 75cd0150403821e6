"""What the user brings: rows, chats, rewards, tools and environments.

Begin with `data/`. `workers/` runs the user's functions in processes of their own.
"""
