import json

import jsonschema
import pytest
import typer
import yaml

from tests.support.cli import yeto, yeto_json
from tools.runs import ROOT
from yeto.cli.main import app


def test_init_writes_a_quick_start_and_schemas_that_take_every_example(tmp_path):
    yeto("init", tmp_path)
    assert yeto_json("rl", "launch", "--dry-run", "--node-inventory", tmp_path / "local.yaml")["prompts"] == 81
    job, inventory = (json.loads((tmp_path / f"{name}.schema.json").read_text()) for name in ("job", "inventory"))
    for path in [*ROOT.glob("inventories/*.yaml"), *ROOT.glob("examples/*/job.yaml")]:
        jsonschema.validate(yaml.safe_load(path.read_text()), job if path.name == "job.yaml" else inventory)
    with pytest.raises(jsonschema.ValidationError, match="famly"):
        jsonschema.validate({"nodes": [{"famly": "cpu"}]}, inventory)
    assert "AdamW" in job["$defs"]["OptimizerConfig"]["properties"]["lr"]["description"]
    (tmp_path / "job.yaml").write_text("mine")
    assert "would be lost" in yeto("init", tmp_path, status=2).stderr


def test_every_commands_help_has_an_example_and_the_shell_completes():
    root = typer.main.get_command(app)
    commands = [
        command for group in root.commands.values() for command in getattr(group, "commands", {"": group}).values()
    ]
    assert len(commands) > 20
    assert [each.name for each in commands if "Example: yeto " not in each.help] == []
    completing = {"_YETO_COMPLETE": "complete_bash", "COMP_WORDS": "yeto rl st", "COMP_CWORD": "2"}
    assert sorted(yeto(env=completing).stdout.split()) == ["status", "stop"]
