"""A game of three rooms. Each has two doors and a dragon. The player is told its door, and must take the other."""

import re

ROOMS = 3


class Dungeon:
    def __init__(self, row):
        # Such as "red blue red, green white white, ...": each room's two doors, and then the dragon's.
        self.rooms = [room.split() for room in row["rooms"].split(",")]

    def describe_room(self):
        left, right, dragon = self.rooms[0]
        text = f"A dragon waits behind the {dragon} door. Do you open the {left} door or the {right} door?"
        return {"role": "user", "content": text}

    def reset(self):
        return [{"role": "system", "content": "Answer with one colour."}, self.describe_room()]

    def step(self, message):
        left, right, dragon = self.rooms.pop(0)
        choice = re.search(rf"\b({left}|{right})\b", message["content"].lower())
        is_safe = choice is not None and choice[0] != dragon
        # Any other number becomes a metric. This one tells a wrong move from a turn that makes no move.
        result = {"reward": is_safe / ROOMS, "named_a_door": choice is not None}
        if not is_safe or not self.rooms:
            return result | {"done": True}
        return result | {"messages": [self.describe_room()]}
