"""`yeto init`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from yeto.cli.output import show
from yeto.config.secrets import MASK, is_secret
from yeto.errors import BadInput

_SCHEMAS = {"local.yaml": "inventory", "job.yaml": "job"}


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
    from_verl: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make job.yaml of this verl or siiRL script, which is not run.")
    ] = None,
) -> None:
    """Write the quick start's files, with JSON Schemas that give editors completion.

    Example: yeto init first-run
    """
    from yeto.config.reference import json_schemas

    if from_verl:
        job, advice = _converted(from_verl)
        files = {"job.yaml": job}
    else:
        quick_start = Path(__file__).with_name("quickstart").iterdir()
        files = {path.name: path.read_text(encoding="utf-8").replace("inventories/", "") for path in quick_start}
        advice = f"Run it: yeto rl launch --node-inventory {folder / 'local.yaml'}"
    for name in files.keys() & _SCHEMAS.keys():
        files[name] = f"# yaml-language-server: $schema={_SCHEMAS[name]}.schema.json\n{files[name]}"
    for name, text in files.items():
        path = folder / name
        if path.exists() and path.read_bytes() != text.encode():
            raise BadInput(f"{path}: exists, and would be lost. Name another folder.")
    files |= {f"{name}.schema.json": json.dumps(schema, indent=2) + "\n" for name, schema in json_schemas().items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    show(f"Wrote {', '.join(sorted(files))}.\n{advice}")


def _converted(script: Path) -> tuple[str, str]:
    """The job's text, and what its user must know."""
    import yaml

    from yeto.config.from_verl import job_from_verl
    from yeto.config.text import read_text
    from yeto.config.verl_script import read_overrides

    overrides = read_overrides(read_text(script, limit_mib=1))
    if not overrides:
        raise BadInput(f"{script}: has no overrides such as data.train_batch_size=1024. Name the script that has them.")
    conversion = job_from_verl(overrides)
    lines = ["Not carried over:"] if conversion.left_out else []
    for override, cause in conversion.left_out:
        value = MASK if is_secret(override.key, override.value) else override.value
        lines.append(f"  {script}:{override.line}: {override.key}={value}: {cause}.")
    lines += [f"Add `{key}` to job.yaml." for key in ("model", "data") if key not in conversion.job]
    if not any(override.key == "algorithm.adv_estimator" for override in overrides):
        lines.append("The script names no algorithm.adv_estimator, so verl would use a critic. This job uses GRPO.")
    if "answers_per_prompt" not in conversion.job["rollout"]:
        lines.append("rollout.answers_per_prompt keeps yeto's default, as the script gives no rollout.n.")
    if not conversion.job["rollout"]["staleness"]:
        lines.append("rollout.staleness is 0, as in verl. At 1, the samplers work while the trainer does.")
    lines.append("Next, write an inventory with `yeto nodes discover`, and check the job with `yeto rl plan`.")
    return yaml.safe_dump(conversion.job, sort_keys=False, allow_unicode=True), "\n".join(lines)
