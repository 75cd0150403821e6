"""A teacher scores the student's token ids, so the two must mean the same by each."""

from pathlib import Path

from yeto.errors import BadInput, quoted
from yeto.families import config_number
from yeto.quant.checkpoint import read_config, read_json_object


def _tokens_by_id(folder: Path) -> dict[int, str]:
    if not (folder / "tokenizer.json").exists():
        raise BadInput(f"{folder}: has no tokenizer.json, by which a teacher's vocabulary is compared. Add it.")
    tokenizer = read_json_object(folder / "tokenizer.json")
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, dict):
        tokens = {number: token for token, number in vocabulary.items()}
    else:  # a unigram model lists its pieces with their scores
        tokens = {number: piece for number, (piece, _) in enumerate(vocabulary)}
    return tokens | {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}


def require_same_vocabulary(student: Path, teacher: Path, name: str) -> None:
    own = _tokens_by_id(student)
    theirs = _tokens_by_id(teacher)
    fix = "Use a teacher with the model's tokenizer, such as a larger one of its family."
    differing = min(
        (number for number in own.keys() | theirs.keys() if own.get(number) != theirs.get(number)), default=None
    )
    if differing is not None:
        raise BadInput(
            f"{name}: the teacher has another vocabulary. Its token {differing} is {quoted(theirs.get(differing))}, "
            f"and the model's is {quoted(own.get(differing))}. {fix}"
        )
    rows, teacher_rows = (config_number(read_config(folder), "vocab_size") for folder in (student, teacher))
    if teacher_rows < rows:
        raise BadInput(f"{name}: the teacher's vocabulary has {teacher_rows:,} rows, and the model's {rows:,}. {fix}")
