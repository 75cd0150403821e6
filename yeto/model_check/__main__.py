"""`python -m yeto.model_check [FOLDER]` checks the config.json on stdin. FOLDER has the model's own trusted code."""

import json
import sys
from pathlib import Path

from yeto.errors import YetoError
from yeto.processes import quick_imports

if __name__ == "__main__":
    with quick_imports():
        import torch
        import transformers

        from yeto.model_check.verdict import check_config
        from yeto.modeling.structure.own_code import load_own_code

    torch.set_num_threads(1)  # the copy is tiny
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = json.load(sys.stdin)
        if sys.argv[1:]:
            load_own_code(Path(sys.argv[1]))
        print("\n" + check_config(config).model_dump_json())
    except YetoError as error:
        sys.exit(str(error))
    except Exception as error:  # a config class may raise anything
        cause = " ".join(str(error).split()) or type(error).__name__
        sys.exit(f"transformers cannot build the model from its config.json: {cause}")
