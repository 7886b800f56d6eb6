"""The script that a job with a `recipe` runs. Its one argument is the recipe, as JSON."""

import importlib.util
import sys

from regrow.core.common.errors import BadInput
from regrow.core.config.recipe_spec import RECIPE_LIBRARIES, RecipeSpec, requirements


def main(text: str) -> None:
    """Check that the recipe's libraries are installed, and train."""
    if absent := [name for name in RECIPE_LIBRARIES if not importlib.util.find_spec(name)]:
        raise BadInput(
            f"recipe: needs {', '.join(absent)}, which this node does not have. "
            f"Add to the job's `setup`: pip install {requirements(absent)}"
        )
    from regrow.training.recipes import train_loop

    train_loop.fit(train_loop.prepare(RecipeSpec.model_validate_json(text)))


if __name__ == "__main__":
    main(sys.argv[1])
