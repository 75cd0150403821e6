"""A reward with verl's signature: 1 when the answer's last number is the truth."""

import re


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", solution_str.replace(",", ""))
    return float(bool(numbers) and float(numbers[-1]) == float(ground_truth))
