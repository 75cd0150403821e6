"""A game of three rooms. Each holds a key and three doors. A door of another colour than the key ends the game."""

import re

ROOMS = 3


class Dungeon:
    def __init__(self, row):
        # Such as "red blue green blue, ...": each room's three doors, and then its key.
        self.rooms = [room.split() for room in row["rooms"].split(",")]

    def describe_room(self):
        first, second, third, key = self.rooms[0]
        text = f"You find a {key} key. Do you open the {first}, {second} or {third} door?"
        return {"role": "user", "content": text}

    def reset(self):
        return [{"role": "system", "content": "Answer with one colour."}, self.describe_room()]

    def step(self, message):
        *doors, key = self.rooms.pop(0)
        choice = re.search("|".join(doors), message["content"].lower())
        opens = choice is not None and choice[0] == key
        # Any other number becomes a metric. This one tells a wrong move from a turn that makes no move.
        result = {"reward": opens / ROOMS, "named_a_door": choice is not None}
        if not opens or not self.rooms:
            return result | {"done": True}
        return result | {"messages": [self.describe_room()]}
